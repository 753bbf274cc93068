package sharing

import (
	"context"
	"math"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/core/schedule"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// quickIndex is the most open messages whose keys a round reads itself.
const quickIndex = 1 << 12

type purpose uint8

const (
	// admitting finds the next messages that the group is to get.
	admitting purpose = iota
	// indexing reads the keys of the open and the overruled messages.
	indexing
	// checking finds how much of some progress has survived a lost tail.
	checking
)

// scan is a read of a track for a dispatcher. While it runs it uses nothing of the dispatcher's.
type scan struct {
	purpose purpose
	track   *track
	source  *topics.Queue
	// version and frontier are the track's when it was asked for.
	version  int
	frontier int64
	ordered  bool
	selector *filter.Filter
	// ranges and overruled have pairs of offsets. limit is how many messages to admit.
	ranges, overruled []int64
	limit             int64
	progress          *wire.Progress
	// start is where indexing begins. No worker has a message before it.
	start uint64

	// next is how far it came, or how much has survived. matches and attempts are as in a step, and count is their messages.
	next, count int64
	matches     []int64
	attempts    []int32
	keyed       []keyed
	keys        *keys
	err         error
}

// answers reports whether s has found what a job asks for.
func (s *scan) answers(job *scan) bool {
	return s.purpose == job.purpose && s.version == job.version && s.frontier == job.frontier && s.selector == job.selector && s.progress == job.progress
}

func (s *scan) slow() bool {
	if s.purpose == checking {
		return s.source.InBucket(uint64(s.progress.Offset))
	}
	var messages int64
	for pair := range slices.Chunk(slices.Concat(s.overruled, s.ranges), 2) {
		if messages += pair[1] - pair[0]; reading.Far(s.source, pair[0]) || s.purpose == indexing && messages > quickIndex {
			return true
		}
	}
	return false
}

func (s *scan) run(ctx context.Context, reader *reading.Reader) {
	switch s.purpose {
	case admitting:
		s.err = s.admit(reader)
	case indexing:
		s.keys = newKeys()
		if s.err = s.visit(ctx, reader, s.overruled, s.keys.overrule); s.err == nil {
			s.err = s.visit(ctx, reader, s.ranges, s.keys.add)
		}
	case checking:
		s.err = reader.Explain(s.check())
	}
}

func (s *scan) admit(reader *reading.Reader) error {
	inLane := s.source.LaneName() != ""
	next, err := reader.Scan(s.source, uint64(s.ranges[0]), uint64(s.ranges[1]), s.selector, func(m reading.Message) bool {
		offset := int64(m.Offset)
		if !inLane {
			s.matches = consumers.AppendRange(s.matches, offset, offset+1)
		} else if coming, _ := schedule.History(m.View); len(s.attempts) > 0 && s.attempts[len(s.attempts)-1] == max(coming, 1)-1 {
			s.matches[len(s.matches)-1]++
		} else {
			s.matches, s.attempts = append(s.matches, offset, offset+1), append(s.attempts, max(coming, 1)-1)
		}
		if s.ordered {
			s.keyed = append(s.keyed, keyOf(m))
		}
		s.count++
		return s.count < s.limit
	})
	if s.next = int64(next); err == nil && s.next == s.ranges[0] {
		return errNoMessage(s.source, s.next)
	}
	return err
}

func errNoMessage(q *topics.Queue, offset int64) error {
	return errcode.New(errcode.MessageNotFound, "queue %d holds no message at offset %d", q.ID, offset)
}

// visit hands over the messages of some ranges from s.start on. It fails if one has been deleted since.
func (s *scan) visit(ctx context.Context, reader *reading.Reader, ranges []int64, take func(keyed)) error {
	for pair := range slices.Chunk(ranges, 2) {
		for from, end := max(uint64(pair[0]), s.start), uint64(pair[1]); from < end; {
			next, err := reader.Scan(s.source, from, end, nil, func(m reading.Message) bool {
				take(keyOf(m))
				return true
			})
			switch {
			case ctx.Err() != nil:
				return errStopping
			case err != nil:
				return err
			case next == from:
				return errNoMessage(s.source, int64(from))
			}
			from = next
		}
	}
	return nil
}

func (s *scan) check() error {
	s.next = math.MaxInt64
	for _, span := range slices.Concat([]*wire.Span{{End: s.progress.Offset, Epoch: s.progress.Epoch}}, s.progress.Done) {
		survived, err := s.source.Survived(uint64(span.End), replication.Term(span.Epoch))
		if err != nil {
			return err
		}
		if int64(survived) < span.End {
			s.next = min(s.next, int64(survived))
		}
	}
	return nil
}
