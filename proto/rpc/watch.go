package rpc

import (
	"net"
	"sync"
	"time"
)

// phase is what a link is waiting for its peer to do.
type phase uint8

const (
	working  phase = iota // nothing: the server has the turn
	greeting              // shake hands, or show its first header
	idle                  // begin a call
	reading               // finish a request
	writing               // take a reply
)

// watch times a link's waits, and ends one by making its read or write fail. Then the link is over.
type watch struct {
	socket net.Conn
	server *Server

	mu       sync.Mutex
	phase    phase
	since    time.Time
	share    *share // that others would want back; nil while the call holds nothing
	expired  phase  // the wait that was ended, or working
	stopping bool
}

// begin starts a wait.
func (w *watch) begin(p phase) {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.phase, w.since = p, now
	w.stopWaiting()
}

// end finishes a wait. It reports false if that was too late, even though the peer may have done its part since.
func (w *watch) end() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.phase = working
	return w.expired == working
}

// ended returns the wait that was cut short, if any.
func (w *watch) ended() (expired phase, stopping bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.phase = working
	return w.expired, w.stopping
}

func (w *watch) holds(s *share) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.share = s
}

func (w *watch) check(now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	limit := w.server.timeouts.frame
	switch {
	case w.phase == working:
		return
	case w.phase == greeting:
		limit = w.server.timeouts.greeting
	case w.phase == idle:
		limit = w.server.config.Limits.IdleTimeout
	case w.share != nil && w.share.wanted(now):
		limit = w.server.timeouts.pressed
	}
	if now.Sub(w.since) > limit {
		w.expire()
	}
}

// stop ends every wait, now and later, except that for a reply to be taken.
func (w *watch) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopping = true
	w.stopWaiting()
}

func (w *watch) stopWaiting() {
	if w.stopping && w.phase != working && w.phase != writing {
		w.expire()
	}
}

func (w *watch) expire() {
	w.expired, w.phase = w.phase, working
	_ = w.socket.SetDeadline(time.Unix(1, 0)) // fails only if the socket is closed, which ends the wait too
}
