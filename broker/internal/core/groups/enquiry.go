package groups

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file finds out whether the owner of a queue has a message, which only the owner knows. A leased member is asked
// in the reply to its heartbeat, and answers with the next. For an unleased one, its front end knows what it has fetched.

// enquiryWait is how long a member has to answer.
const enquiryWait = time.Second

// Fetches returns the unleased member that has been given a message, if one has.
type Fetches func(r consumers.QueueReader, at consumers.TrackID, offset, ordinal int64) (member string, fetched bool)

// enquiries are those that wait for an answer.
type enquiries struct {
	mu       sync.Mutex
	byMember map[consumers.MemberKey][]*enquiry
	fetches  Fetches
}

type enquiry struct {
	wire.Enquiry
	// answer gets one value, which is nil if the member cannot be asked.
	answer chan *wire.Sighting
}

// AskFrontEnd names who knows what unleased members have fetched.
func (s *Service) AskFrontEnd(fetches Fetches) {
	s.enquiries.mu.Lock()
	defer s.enquiries.mu.Unlock()
	s.enquiries.fetches = fetches
}

// hear takes the answers of a heartbeat, and returns what the member has yet to be asked.
func (k *enquiries) hear(member consumers.MemberKey, answers []*wire.Sighting) (open []*wire.Enquiry) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, e := range k.byMember[member] {
		switch i := slices.IndexFunc(answers, func(a *wire.Sighting) bool { return a.ID == e.ID }); {
		case len(e.answer) > 0:
		case answers == nil:
			e.answer <- nil
		case i >= 0:
			e.answer <- answers[i]
		default:
			open = append(open, &e.Enquiry)
		}
	}
	return open
}

func (k *enquiries) change(member consumers.MemberKey, change func([]*enquiry) []*enquiry) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.byMember == nil {
		k.byMember = make(map[consumers.MemberKey][]*enquiry)
	}
	if k.byMember[member] = change(k.byMember[member]); len(k.byMember[member]) == 0 {
		delete(k.byMember, member)
	}
}

// Enquire returns what the owner of a queue says of an unfinished message, and who that is. The stage is unknown if it
// does not say, and the sighting's Error then says why.
func (s *Service) Enquire(ctx context.Context, r consumers.QueueReader, at consumers.TrackID, offset, ordinal int64) (member string, seen *wire.Sighting) {
	if r.Unleased {
		s.enquiries.mu.Lock()
		fetches := s.enquiries.fetches
		s.enquiries.mu.Unlock()
		if fetches != nil {
			if member, fetched := fetches(r, at, offset, ordinal); fetched {
				return member, &wire.Sighting{Stage: wire.Stage_InFlight}
			}
		}
		return r.OwnerName, &wire.Sighting{Stage: wire.Stage_Waiting}
	}
	key := consumers.MemberKey{Group: r.Group, Instance: r.Owner}
	e := &enquiry{
		Enquiry: wire.Enquiry{ID: chance.ID(), Queue: &wire.QueueRef{TopicID: at.TopicID, Queue: at.Queue}, Retry: at.Retry, Offset: offset},
		answer:  make(chan *wire.Sighting, 1),
	}
	s.enquiries.change(key, func(all []*enquiry) []*enquiry { return append(all, e) })
	defer s.enquiries.change(key, func(all []*enquiry) []*enquiry {
		return slices.DeleteFunc(all, func(other *enquiry) bool { return other == e })
	})
	s.skips.rouse()
	select {
	case seen = <-e.answer:
		if seen != nil {
			return r.OwnerName, seen
		}
		return r.OwnerName, &wire.Sighting{Error: "it is not committed, and the member that has its queue runs an SDK that cannot be asked about it"}
	case <-time.After(enquiryWait):
	case <-ctx.Done():
	}
	return r.OwnerName, &wire.Sighting{Error: "it is not committed, and the member that has its queue did not answer"}
}
