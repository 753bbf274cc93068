package consumer

import "github.com/perigeemq/perigee/proto/rpc"

// loan is the memory of one reply, for a consumer that reuses it. Consumer.mu guards it. A stream that stops
// never gives up its chunks, which leaves their reply to the garbage collector.
type loan struct {
	rpc.Loan
	// chunks counts those that lie in it and whose messages the application may yet read.
	chunks int
}

// spend notes that Poll has returned the last message of ch.
func (p *poller) spend(ch *chunk) {
	if ch.loan != nil {
		p.spent = append(p.spent, ch.loan)
	}
}

// reclaim takes back the memory that only the messages of the last Poll were using.
func (p *poller) reclaim() {
	for _, l := range p.spent {
		if l.chunks--; l.chunks == 0 {
			l.Return()
		}
	}
	clear(p.spent)
	p.spent = p.spent[:0]
}
