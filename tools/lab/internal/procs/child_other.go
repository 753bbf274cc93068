//go:build !linux

package procs

import "syscall"

// A child stays in its parent's process group, so that at least Ctrl-C ends both.
func childAttributes() *syscall.SysProcAttr { return nil }
