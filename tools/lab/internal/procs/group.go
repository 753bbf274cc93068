package procs

import (
	"bytes"
	"context"
	"fmt"
	"os"
)

// Group is processes that end together, and their ports. One goroutine at a time may use it.
type Group struct {
	*Ports
	members []*Process
	logs    []string
}

// NewGroup reserves a block of ports.
func NewGroup() (*Group, error) {
	ports, err := ReservePorts()
	return &Group{Ports: ports}, err
}

// Start starts a member.
func (g *Group) Start(spec Spec) error {
	p, err := Start(spec)
	if err == nil {
		g.members, g.logs = append(g.members, p), append(g.logs, spec.Log)
	}
	return err
}

// AwaitListening waits for the members, in the order of their starts, to listen on an address each. An error
// ends with the last of that member's log.
func (g *Group) AwaitListening(ctx context.Context, addresses ...string) error {
	for i, address := range addresses {
		if err := g.members[i].AwaitListening(ctx, address); err != nil {
			log, _ := os.ReadFile(g.logs[i]) // the log only adds to the error
			return fmt.Errorf("%w: %q", err, bytes.TrimSpace(log[max(len(log)-400, 0):]))
		}
	}
	return nil
}

// Pids are the members'.
func (g *Group) Pids() []int {
	var pids []int
	for _, p := range g.members {
		pids = append(pids, p.Pid())
	}
	return pids
}

// Pause stops every member until Resume.
func (g *Group) Pause() {
	for _, p := range g.members {
		p.Pause()
	}
}

func (g *Group) Resume() {
	for _, p := range g.members {
		p.Resume()
	}
}

// Close kills the members, and gives the ports back.
func (g *Group) Close() {
	for _, p := range g.members {
		p.Kill()
	}
	g.Ports.Close()
}
