//go:build !amd64

package prefetch

func lines(Address, int) {}
