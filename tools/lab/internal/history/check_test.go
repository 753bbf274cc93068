package history

import (
	"slices"
	"testing"
	"time"
)

var queue = Queue{Topic: "t"}

func minute(n int64) time.Time { return time.Unix(1e9+60*n, 0) }

// message returns the nth message of the one key, as read at an offset.
func message(n, offset int64, term uint32) Read {
	return Read{Name: Name{"k", n}, Digest: uint64(n), Place: Place{Offset{queue, offset}, term}, StoredAt: minute(n), At: minute(n)}
}

// sound returns a history in which message n is sent, read and handled in minute n.
func sound() *History {
	h := &History{Readers: []Reader{{Name: "r"}}, Retention: time.Minute}
	h.Groups = []Group{{Terms: Terms{Name: "g", Topic: "t", Ordered: true}, Joined: Span{minute(-1), minute(-1)}}}
	for n := range int64(4) {
		h.add(message(n, n, 1))
	}
	return h
}

func (h *History) add(read Read) {
	h.Sends = append(h.Sends, Send{
		Name: read.Name, Topic: "t", Digest: read.Digest, Fate: Kept, Ordered: true, Receipt: new(read.Place), Begun: read.At, Settled: read.At,
	})
	h.store(read)
}

func (h *History) store(read Read) {
	h.Final = append(h.Final, read)
	h.Readers[0].Events = append(h.Readers[0].Events, Event{Read: new(read)})
	g := &h.Groups[0]
	g.Handlings = append(g.Handlings, Handling{Member: "m", Read: read, Ended: read.At.Add(time.Second)})
	g.Commits = append(g.Commits, Commit{Offset{read.Place.Offset.Queue, read.Place.Offset.Index + 1}, read.At.Add(2 * time.Second), read.At.Add(2 * time.Second)})
}

// elsewhere returns the nth message of the one key, as the first of another queue.
func elsewhere(n int64, number int, migrated bool) Read {
	read := message(n, 0, 1)
	read.Place.Offset.Queue = Queue{Topic: "t", Number: number, Migrated: migrated}
	return read
}

// reshape has the key go on in a new queue, and then on a new cluster.
func (h *History) reshape() {
	h.Reshaped, h.Readers[0].Ordered = true, true
	h.add(elsewhere(4, 1, false))
	h.add(elsewhere(5, 0, true))
}

func (h *History) tell(g Gap) { h.Readers[0].Events = append(h.Readers[0].Events, Event{Gap: &g}) }

// expire has the queue start at an offset from some minute on.
func (h *History) expire(start, at int64) {
	h.Final = slices.DeleteFunc(h.Final, func(r Read) bool { return r.Place.Offset.Index < start })
	h.Expired = append(h.Expired, Expiry{Offset{queue, start}, minute(at)})
}

// tellAll tells the reader and the group of an expiry.
func (h *History) tellAll(first, end, at int64) {
	gap := Gap{Queue: queue, First: first, End: end, At: minute(at)}
	h.tell(gap)
	h.Groups[0].Gaps = append(h.Groups[0].Gaps, gap)
}

// blackout undoes the answers of the five seconds before a time.
func blackout(at time.Time) []Span { return []Span{{at.Add(-5 * time.Second), at}} }

// vanish makes it as if the last message had never been stored.
func (h *History) vanish() {
	h.Final, h.Readers[0].Events, h.Groups[0].Handlings = h.Final[:3], h.Readers[0].Events[:3], h.Groups[0].Handlings[:3]
	h.Groups[0].Commits = h.Groups[0].Commits[:3]
}

// overwrite loses the last message after it was read, and stores another in its place.
func (h *History) overwrite(told bool) {
	h.Final = h.Final[:3]
	h.Groups[0].Gaps = []Gap{{Queue: queue, First: 3, End: 4, Lost: true}}
	if told {
		h.tell(Gap{Queue: queue, First: 3, End: 4, Lost: true})
	}
	h.add(message(4, 3, 2))
}

// rival has another member handle the last message at the same time.
func (h *History) rival() {
	second := h.Groups[0].Handlings[3]
	second.Member = "rival"
	h.Groups[0].Handlings = append(h.Groups[0].Handlings, second)
	h.Groups[0].Lapses = []Lapse{{"m", minute(3).Add(time.Second)}}
}

func TestCheck(t *testing.T) {
	soonAfterLast := blackout(minute(3).Add(time.Second))
	judge(t, cases{
		"nothing wrong":              {func(*History) {}, nil},
		"acknowledged and missing":   {(*History).vanish, []Kind{Lost}},
		"timer that never fires":     {func(h *History) { h.vanish(); h.Sends[3].Receipt = nil }, []Kind{Lost}},
		"unknown outcome, missing":   {func(h *History) { h.vanish(); h.Sends[3].Fate, h.Sends[3].Receipt = Unknown, nil }, nil},
		"unknown outcome, stored":    {func(h *History) { h.Sends[3].Fate, h.Sends[3].Receipt = Unknown, nil }, nil},
		"refused and stored":         {func(h *History) { h.Sends[3].Fate = Refused }, []Kind{Unwanted}},
		"cancelled and fired":        {func(h *History) { h.Sends[3].Fate = Cancelled }, []Kind{Unwanted}},
		"rolled back and delivered":  {func(h *History) { h.Sends[3].Fate = RolledBack }, []Kind{Unwanted}},
		"timer on time":              {func(h *History) { h.Sends[3].Due = minute(3) }, nil},
		"timer early":                {func(h *History) { h.Sends[3].Due = minute(3).Add(time.Millisecond) }, []Kind{Early}},
		"stored twice":               {func(h *History) { h.store(message(3, 4, 1)) }, []Kind{Repeated, Redelivered}},
		"not where the receipt says": {func(h *History) { h.Sends[3].Receipt.Offset.Index = 9 }, []Kind{Repeated}},
		"never sent":                 {func(h *History) { h.store(message(9, 4, 1)) }, []Kind{NeverSent}},
		"wrong body for a reader":    {func(h *History) { h.Readers[0].Events[1].Read.Digest++ }, []Kind{WrongBody}},
		"wrong body for a handler":   {func(h *History) { h.Groups[0].Handlings[1].Read.Digest++ }, []Kind{WrongBody}},
		"stored out of order": {func(h *History) {
			h.Groups[0].Ordered = false
			h.add(message(5, 4, 1))
			h.add(message(4, 5, 1))
			h.Groups[0].Commits = nil
		}, []Kind{Reordered}},

		"key changes its queue":         {func(h *History) { h.add(elsewhere(4, 1, false)) }, []Kind{Reordered}},
		"key goes on in later queues":   {(*History).reshape, nil},
		"key goes back to an old queue": {func(h *History) { h.reshape(); h.Groups[0].Ordered = false; h.add(message(6, 4, 1)) }, []Kind{Reordered}},
		"group begins a new queue early": {func(h *History) {
			h.reshape()
			h.Groups[0].Handlings[4].Ended, h.Groups[0].Commits = minute(6), nil
		}, []Kind{Reordered}},
		"ordered reader begins a new queue early": {func(h *History) {
			h.reshape()
			slices.Reverse(h.Readers[0].Events[3:5])
		}, []Kind{Reordered}},

		"last reading repeats":         {func(h *History) { h.Final = append(h.Final, h.Final[3]) }, []Kind{Repeated}},
		"last reading is out of order": {func(h *History) { slices.Reverse(h.Final[1:3]) }, []Kind{Repeated}},
		"reader skips":                 {func(h *History) { h.Readers[0].Events = slices.Delete(h.Readers[0].Events, 1, 2) }, []Kind{Skipped}},
		"reader goes back":             {func(h *History) { h.Readers[0].Events = append(h.Readers[0].Events, h.Readers[0].Events[3]) }, []Kind{Repeated}},
		"expired after it was read": {func(h *History) {
			h.expire(2, 4)
		}, nil},
		"expired unread, and told": {func(h *History) {
			h.expireUnread()
		}, nil},
		"told of an expiry that did not happen": {func(h *History) { h.tell(Gap{Queue: queue, First: 4, End: 5}) }, []Kind{Skipped}},

		"overwritten with power on": {func(h *History) { h.overwrite(true) }, []Kind{Lost, TwoMessages}},
		"blackout, told":            {func(h *History) { h.Losses = soonAfterLast; h.overwrite(true) }, nil},
		"blackout, and the offset expires": {func(h *History) {
			h.Losses = soonAfterLast
			h.overwrite(true)
			slices.Reverse(h.Groups[0].Handlings) // so that the lost message is the last one seen
			h.expire(4, 9)
		}, nil},
		"blackout, not told": {func(h *History) { h.Losses = soonAfterLast; h.overwrite(false) }, []Kind{Repeated}},
		"blackout, new message skipped": {func(h *History) {
			h.Losses = soonAfterLast
			h.overwrite(false)
			h.Readers[0].Events = h.Readers[0].Events[:4]
		}, []Kind{Untold, Skipped}},
		"blackout long after the flush": {func(h *History) { h.Losses = blackout(minute(4)); h.vanish() }, []Kind{Lost}},
		"blackout before the send":      {func(h *History) { h.Losses = blackout(minute(2)); h.vanish() }, []Kind{Lost}},

		"group gives up on a message": {func(h *History) { h.Groups[0].Handlings[1].Failed = true }, []Kind{Skipped, Premature}},
		"ordered group runs ahead":    {func(h *History) { h.Groups[0].Handlings[1].Ended, h.Groups[0].Commits = minute(3), nil }, []Kind{Reordered}},
		"concurrent group runs ahead": {func(h *History) {
			h.Groups[0].Handlings[1].Ended, h.Groups[0].Ordered, h.Groups[0].Commits = minute(3), false, nil
		}, nil},
		"two owners": {(*History).rival, []Kind{TwoOwners}},
		"former owner paused in a call": {func(h *History) {
			h.rival()
			h.Groups[0].Pauses = []Pause{{"m", minute(3), minute(4)}}
		}, nil},
		"former owner goes on after a pause": {func(h *History) {
			h.rival()
			h.Groups[0].Pauses = []Pause{{"m", minute(2), minute(3).Add(-time.Second)}}
		}, []Kind{TwoOwners}},
		"offset goes back": {func(h *History) { h.Groups[0].Commits[3].Offset.Index = 1 }, []Kind{WentBack}},
		"offset goes back after a blackout, untold": {func(h *History) {
			h.Groups[0].Commits[3].Offset.Index, h.Losses = 2, blackout(minute(1))
		}, []Kind{WentBack}},
		"offset goes back after a blackout, told": {func(h *History) {
			h.Groups[0].Commits[3].Offset.Index, h.Losses = 2, blackout(minute(1))
			h.Groups[0].Gaps = []Gap{{Queue: queue, First: 2, End: 3, Lost: true}}
		}, nil},
		"offset goes back in a blackout": {func(h *History) {
			h.Groups[0].Commits[3].Offset.Index, h.Losses = 1, blackout(minute(3))
		}, nil},
	})
}

// cases are changes to a sound history, each with the kinds of violation that it makes.
type cases map[string]struct {
	change func(h *History)
	want   []Kind
}

func judge(t *testing.T, all cases) {
	t.Helper()
	for name, test := range all {
		t.Run(name, func(t *testing.T) {
			h := sound()
			test.change(h)
			violations := Check(h)
			var got []Kind
			for _, v := range violations {
				got = append(got, v.Kind)
			}
			slices.Sort(got)
			if !slices.Equal(slices.Compact(got), slices.Sorted(slices.Values(test.want))) {
				t.Fatalf("want %q, got %q", test.want, violations)
			}
		})
	}
}

func TestReportIsBounded(t *testing.T) {
	h := &History{}
	for n := range int64(1000) {
		h.Sends = append(h.Sends, Send{Name: Name{"k", n}, Fate: Kept})
	}
	if got := len(Check(h)); got != maxPerKind {
		t.Fatalf("got %d violations", got)
	}
}
