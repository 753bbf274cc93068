// Package procs builds Perigee's servers and runs programs as child processes on loopback ports.
//
// On Linux a child dies with its parent, however that ends. Signals go to one pid, never to a name or a group.
package procs

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

const quitTimeout = 5 * time.Second

// Spec describes a process.
type Spec struct {
	Path string
	Args []string
	// Env is added to the parent's environment, less Perigee's settings: those could point a child at a real
	// cluster. The PERIGEE_FAULT_ switches are inherited.
	Env []string
	// Log is the file that standard output and standard error are appended to.
	Log string
}

// Process is one run of a program. Its methods may be called from any goroutine, and after it has ended.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error // set before done is closed
}

// Start starts a process.
func Start(spec Spec) (*Process, error) {
	log, err := os.OpenFile(spec.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &Process{cmd: exec.Command(spec.Path, spec.Args...), done: make(chan struct{})}
	p.cmd.Env = append(slices.DeleteFunc(os.Environ(), isSetting), spec.Env...)
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = log, log, childAttributes()
	started := make(chan error)
	go func() {
		// The kernel ties the child's life to the thread that started it, so that thread must outlive it.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := p.cmd.Start()
		started <- err
		if err == nil {
			p.err = p.cmd.Wait()
			close(p.done)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

func isSetting(variable string) bool {
	return strings.HasPrefix(variable, "PERIGEE_") && !strings.HasPrefix(variable, "PERIGEE_FAULT_")
}

func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Running reports whether the process has not ended yet. A paused one is running.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Wait waits for the end of the process, and returns nil if its exit status was zero.
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Kill is kill -9. It returns when the process is gone.
func (p *Process) Kill() {
	p.signal(syscall.SIGKILL)
	<-p.done
}

// Terminate sends SIGTERM and waits. A process that outlasts ctx gets SIGQUIT, so that a Go program logs
// where it hangs.
func (p *Process) Terminate(ctx context.Context) error {
	p.signal(syscall.SIGTERM)
	p.Resume()
	select {
	case <-p.done:
		return p.err
	case <-ctx.Done():
		p.Quit()
		return fmt.Errorf("still running after SIGTERM: %w", ctx.Err())
	}
}

// Quit makes a Go program log its goroutines and end. It returns when the process is gone.
func (p *Process) Quit() {
	p.signal(syscall.SIGQUIT)
	p.Resume()
	select {
	case <-p.done:
	case <-time.After(quitTimeout):
		p.Kill()
	}
}

func (p *Process) Pause()  { p.signal(syscall.SIGSTOP) }
func (p *Process) Resume() { p.signal(syscall.SIGCONT) }

// signal can fail only because the process has ended, which Done reports.
func (p *Process) signal(s syscall.Signal) { _ = p.cmd.Process.Signal(s) }
