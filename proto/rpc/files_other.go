//go:build !unix

package rpc

import "math"

func openFileLimit() int { return math.MaxInt32 }
