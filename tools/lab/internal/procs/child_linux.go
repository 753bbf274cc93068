package procs

import "syscall"

// A process group of its own keeps the terminal's Ctrl-C from a child, so that its parent decides how it ends.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
}
