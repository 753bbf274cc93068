package rpc

import "sync/atomic"

// Transports counts connections, open or closed, by what carries them.
type Transports struct{ Netpoll, Go uint64 }

// Transports counts the connections that the server has accepted.
func (s *Server) Transports() Transports { return s.transports.load() }

// Transports counts the connections that the pool has made.
func (p *Pool) Transports() Transports { return p.transports.load() }

type transportCounts struct{ onNetpoll, onGo atomic.Uint64 }

func (t *transportCounts) add(polled bool) {
	if polled {
		t.onNetpoll.Add(1)
	} else {
		t.onGo.Add(1)
	}
}

func (t *transportCounts) load() Transports { return Transports{t.onNetpoll.Load(), t.onGo.Load()} }
