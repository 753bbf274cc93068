package procs

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"syscall"
	"time"
)

// Blocks lie below the ephemeral ranges of Linux and macOS. A port in those could be given to some outgoing
// connection while its server is down for a restart. They end at 20,000, where those of in-process clusters begin.
const (
	firstPort = 12000
	blockSize = 125
	blocks    = 64
)

// Ports is a block of loopback ports. Listening on the first one claims the block against every other user of
// this package, in any process.
type Ports struct {
	claim net.Listener

	mu        sync.Mutex
	next, end int
}

// ReservePorts claims a free block.
func ReservePorts() (*Ports, error) {
	for _, block := range rand.Perm(blocks) {
		first := firstPort + block*blockSize
		if claim, err := net.Listen("tcp", loopback(first)); err == nil {
			return &Ports{claim: claim, next: first + 1, end: first + blockSize}, nil
		}
	}
	return nil, fmt.Errorf("all %d blocks of ports from %d are taken; run fewer clusters at once", blocks, firstPort)
}

// Assign sets each address to a HOST:PORT that nothing listens on, and that was not assigned before.
func (p *Ports) Assign(addresses ...*string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; len(addresses) > 0; p.next++ {
		if p.next == p.end {
			return fmt.Errorf("a block has only %d ports; use a smaller cluster", blockSize-1)
		}
		if address := loopback(p.next); free(address) {
			*addresses[0], addresses = address, addresses[1:]
		}
	}
	return nil
}

// Close gives the block back.
func (p *Ports) Close() error { return p.claim.Close() }

func free(address string) bool {
	// A child forked meanwhile would keep the port bound until its exec.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	l, err := net.Listen("tcp", address)
	return err == nil && l.Close() == nil
}

func loopback(port int) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(port)) }

// AwaitListening returns once address accepts connections, or with an error if the process ends first.
func (p *Process) AwaitListening(ctx context.Context, address string) error {
	var dialer net.Dialer
	for {
		if conn, err := dialer.DialContext(ctx, "tcp", address); err == nil {
			return conn.Close()
		}
		select {
		case <-p.done:
			return fmt.Errorf("%s ended before it listened on %s: %v", p.cmd.Path, address, p.cmd.ProcessState)
		case <-ctx.Done():
			return fmt.Errorf("%s does not listen on %s: %w", p.cmd.Path, address, ctx.Err())
		case <-time.After(5 * time.Millisecond):
		}
	}
}
