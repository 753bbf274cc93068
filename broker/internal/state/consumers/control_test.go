package consumers

import (
	"errors"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// finish has a member finish the messages [first, end).
func (s *shop) finish(first, end int64) {
	s.admit(first, end)
	s.expect(false, wire.Outcome_Finished, s.take(1, int32(end-first)), first, end)
}

func TestOnlyWhatWasNeverReadCountsAsSkipped(t *testing.T) {
	letters := map[Stage]string{Finished: "f", Skipped: "s", SoughtTwice: "?"}
	for name, c := range map[string]struct {
		steps func(*shop)
		want  string
	}{
		"forward":                 {func(s *shop) { s.seek(5) }, "fffss"},
		"back, and undone":        {func(s *shop) { s.seek(1); s.seek(3) }, "f??"},
		"back, and further on":    {func(s *shop) { s.seek(1); s.seek(5) }, "f??ss"},
		"back, and read again":    {func(s *shop) { s.seek(0); s.finish(0, 2); s.seek(4) }, "ff?s"},
		"forward, back, forward":  {func(s *shop) { s.seek(5); s.seek(3); s.seek(5) }, "fffss"},
		"back twice, then undone": {func(s *shop) { s.seek(2); s.seek(0); s.seek(3) }, "???"},
		"undone twice":            {func(s *shop) { s.seek(1); s.seek(3); s.seek(1); s.seek(3) }, "f??"},
	} {
		s := newShop(t, false)
		s.finish(0, 3)
		c.steps(s)
		var got strings.Builder
		for offset := range s.offset(0) {
			p, _ := s.table.Place("g", "", queue0, offset)
			got.WriteString(letters[p.Stage])
		}
		if got.String() != c.want {
			t.Errorf("%s: the messages are %q, want %q", name, got.String(), c.want)
		}
	}
}

func TestASeekThatWouldPassOverMoreThanWasShownIsRefusedWhenApplied(t *testing.T) {
	s := newShop(t, false)
	s.finish(0, 3)
	seek := &groupstate.Seek{Group: "g", TopicID: 1, Queues: []*groupstate.QueuePlace{{Offset: 5}}, SkipLimits: []*wire.SkipLimit{{Messages: 2}}}
	if _, err := s.table.PreviewSeek(Client{Group: "g"}, seek); err != nil {
		t.Fatal(err)
	}
	s.seek(2)
	if _, err := s.apply(SeekGroup, seek); !errors.Is(err, errcode.ChangeConflict) {
		t.Fatalf("the seek gives %v", err)
	}
	s.finish(2, 3)
	if s.must(SeekGroup, seek); s.offset(0) != 5 {
		t.Errorf("the group is at %d", s.offset(0))
	}
}
