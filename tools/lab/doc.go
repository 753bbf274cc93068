// Package lab holds the tests that run Perigee's servers as real processes. They share their machinery with the
// fault runner, cmd/chaos; README.md describes both.
package lab
