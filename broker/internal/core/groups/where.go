package groups

import (
	"errors"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
)

// Where says where one message stands in a group of any kind, or in a broadcast group for the member named reader. A
// message is judged by the filter that the group has now, unless the group came to it with another.
func (s *Service) Where(group, reader string, at consumers.TrackID, offset int64) (consumers.Whereabouts, error) {
	p, err := s.Table.Place(group, reader, at, offset)
	switch {
	case err != nil || at.Retry || p.Attempts > 0 || p.Kept || p.Stage == consumers.Skipped || p.Stage == consumers.Dropped || p.Stage == consumers.SoughtTwice:
		return p.Whereabouts, err
	case (p.Stage == consumers.Finished || p.Stage == consumers.Refiltered) && offset < int64(p.Standing.Began()):
		return consumers.Whereabouts{Stage: consumers.BeforeStart}, nil
	case p.Stage == consumers.Refiltered:
		return p.Whereabouts, nil
	}
	selector, err := filter.Compile(p.Filter)
	if start, end := p.Standing.Queue.Stored.Bounds(); err != nil || selector == nil || offset < int64(start) || offset >= int64(end) {
		return p.Whereabouts, err
	}
	passes := false
	_, err = s.Reader.Scan(p.Standing.Queue, uint64(offset), uint64(offset)+1, selector, func(reading.Message) bool {
		passes = true
		return false
	})
	if errors.Is(err, reading.ErrExpired) {
		return p.Whereabouts, nil
	}
	if !passes && err == nil {
		return consumers.Whereabouts{Stage: consumers.PassedOver}, nil
	}
	return p.Whereabouts, err
}
