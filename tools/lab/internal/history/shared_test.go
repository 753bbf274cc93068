package history

import (
	"slices"
	"testing"
	"time"
)

// share makes the group a shared one, and returns its call of the last message, which takes a second.
func (h *History) share(ordered bool) *Handling {
	g := &h.Groups[0]
	g.Shared, g.Ordered, g.Commits = true, ordered, nil
	for i := range g.Handlings {
		g.Handlings[i].Attempt = 1
	}
	return &g.Handlings[3]
}

// retry has another worker get a message at some second of minute 3, and returns that call.
func (h *History) retry(message int64, at, attempt int) *Handling {
	h.again("n", at, message)
	last := &h.Groups[0].Handlings[len(h.Groups[0].Handlings)-1]
	last.Attempt = attempt
	return last
}

// receive has the last message leased until second 10, to a worker that is no member.
func (h *History) receive(ending Ending) {
	call := h.share(false)
	call.Until, call.Ending, call.Failed = second(10), ending, ending != ""
}

func (h *History) acknowledge() {
	h.Groups[0].Acks = []Ack{{Member: "m", Name: Name{"k", 3}, Span: Span{second(1), second(2)}}}
}

func TestLeases(t *testing.T) {
	slow := func(h *History) { h.share(false).Ended = second(20); h.crash("m", 20); h.retry(3, 15, 2) }
	judge(t, cases{
		"nothing wrong":    {func(h *History) { h.share(true) }, nil},
		"never delivered":  {func(h *History) { h.share(false); h.unhandled() }, []Kind{Skipped}},
		"walked away from": {func(h *History) { h.receive(WalkedAway) }, []Kind{Skipped}},
		"committed over a walker": {func(h *History) {
			h.receive(WalkedAway)
			h.retry(3, 11, 2)
			h.observe(4, 20)
			h.Groups[0].Handlings[4].Ended = second(30)
		}, []Kind{Premature}},
		"two workers in a queue": {func(h *History) { h.share(false).Member = "n"; h.Groups[0].Handlings[2].Ended = second(9) }, nil},

		"two workers at a message": {slow, []Kind{TwoLeases}},
		"one of them frozen":       {func(h *History) { slow(h); h.Groups[0].Pauses = []Pause{{"m", second(1), second(19)}} }, nil},
		"after a lost tail":        {func(h *History) { slow(h); h.Losses = blackout(second(3)) }, nil},
		"before a lease ends":      {func(h *History) { h.receive(WalkedAway); h.retry(3, 9, 2) }, []Kind{TwoLeases}},
		"after it":                 {func(h *History) { h.receive(WalkedAway); h.retry(3, 11, 2) }, nil},
		"after it was given back":  {func(h *History) { h.receive(GaveBack); h.retry(3, 2, 1) }, nil},
		"beside a worker that overstays": {func(h *History) {
			h.receive("")
			h.Groups[0].Handlings[3].Ended = second(20)
			h.retry(3, 11, 2)
		}, nil},

		"after an acknowledgement":     {func(h *History) { h.receive(""); h.acknowledge(); h.retry(3, 11, 2) }, []Kind{AfterAck}},
		"after one that was lost":      {func(h *History) { h.receive(""); h.retry(3, 11, 2) }, nil},
		"after one, and a lost tail":   {func(h *History) { h.receive(""); h.acknowledge(); h.Losses = blackout(second(3)); h.retry(3, 11, 1) }, nil},
		"after one, and a crash":       {func(h *History) { h.share(false); h.acknowledge(); h.crash("m", 5); h.retry(3, 11, 2) }, []Kind{AfterAck}},
		"after a handler had finished": {func(h *History) { h.share(false); h.retry(3, 11, 2) }, []Kind{Redelivered}},

		"an expiry is not counted": {func(h *History) { h.receive(WalkedAway); h.retry(3, 11, 1) }, []Kind{Uncounted}},
		"a failure is not counted": {func(h *History) { h.share(false).Failed = true; h.retry(3, 11, 1) }, []Kind{Uncounted}},
	})
}

func TestSharedOrder(t *testing.T) {
	replay := func(h *History, ordered bool) {
		h.share(ordered)
		h.crash("m", 5)
		h.retry(2, 10, 2)
		h.retry(3, 11, 2)
	}
	judge(t, cases{
		"a key runs ahead":        {func(h *History) { h.share(true); h.Groups[0].Handlings[2].Ended = second(9) }, []Kind{Reordered}},
		"0 1 2 3, crash, 3":       {func(h *History) { h.share(true); h.crash("m", 5); h.retry(3, 10, 2) }, nil},
		"0 1 2 3, crash, 2 3":     {func(h *History) { replay(h, true) }, []Kind{Reordered}},
		"the same, unordered":     {func(h *History) { replay(h, false) }, nil},
		"0 1 2 3, lost tail, 2 3": {func(h *History) { replay(h, true); h.Losses = blackout(second(3)) }, nil},
	})
}

func TestOnlyNewWorkOfAnOrderedSharedGroupIsAnAdvance(t *testing.T) {
	third := minute(2).Add(time.Second)
	for name, c := range map[string]struct {
		change func(*History)
		want   time.Time
	}{
		"ordered and shared": {func(h *History) { h.share(true) }, third},
		"only repeating":     {func(h *History) { h.share(true); h.crash("m", 5); h.retry(2, 10, 2) }, third},
		"only failing":       {func(h *History) { h.share(true); h.retry(3, 10, 1).Failed = true }, third},
		"not ordered":        {func(h *History) { h.share(false) }, time.Time{}},
		"not shared":         {func(h *History) { h.Groups[0].Commits = nil }, time.Time{}},
	} {
		h := sound()
		c.change(h)
		h.Groups[0].Handlings = slices.Delete(h.Groups[0].Handlings, 3, 4)
		if got := Check(h); len(got) != 1 || got[0].Kind != Skipped || !got[0].Pending || !got[0].Advanced.Equal(c.want) {
			t.Errorf("%s: got %#v, want an advance at %v", name, got, c.want)
		}
	}
}

func TestSharedLetters(t *testing.T) {
	// dead has the last message end as a letter after one recorded call, in a group that allows one retry.
	dead := func(h *History, ending Ending, attempt int, unanswered bool) {
		h.receive(ending)
		g := &h.Groups[0]
		g.Handlings[3].Failed, g.Handlings[3].Attempt, g.MaxRetries = true, attempt, 1
		g.Letters = []Letter{{Name: Name{"k", 3}, Digest: 3, Since: second(10), Attempts: attempt, Unanswered: unanswered}}
	}
	judge(t, cases{
		"given up":           {func(h *History) { dead(h, GaveUp, 1, false) }, nil},
		"failed its last":    {func(h *History) { dead(h, "", 2, false) }, nil},
		"failed its first":   {func(h *History) { dead(h, "", 1, false) }, []Kind{WrongLetter}},
		"killed its workers": {func(h *History) { dead(h, WalkedAway, 2, true); h.observe(4, 11) }, nil},
		"killed them, and was resent": {func(h *History) {
			dead(h, WalkedAway, 2, true)
			h.retry(3, 20, 1).HandedBack, h.Groups[0].Letters = true, nil
			h.observe(4, 11)
		}, nil},
		"killed one":            {func(h *History) { dead(h, WalkedAway, 1, true) }, []Kind{WrongLetter}},
		"with no worker lost":   {func(h *History) { dead(h, GaveBack, 2, true) }, []Kind{WrongLetter}},
		"with a worker unheard": {func(h *History) { dead(h, GaveBack, 2, true); h.crash("n", 9) }, nil},
	})
}

// The record may be taken while a dead letter is being resent, when it is in no box and has had no further call.
func TestALetterOnItsWayBack(t *testing.T) {
	resending := func(h *History) {
		h.receive(WalkedAway)
		g := &h.Groups[0]
		g.Handlings[3].Attempt, g.MaxRetries = 2, 1
		h.observe(4, 11)
	}
	acknowledged := func(h *History) { h.Groups[0].Resent = []Name{{"k", 3}} }
	finishedLate := func(h *History) {
		h.Groups[0].Handlings[3].Failed, h.Groups[0].Handlings[3].Ending = false, ""
		h.Groups[0].Handlings[3].Ended = minute(9)
		h.expire(4, 6)
	}
	for name, c := range map[string]struct {
		change           func(*History)
		pending, certain []Kind
	}{
		"before the answer to the resend": {change: func(*History) {}, pending: []Kind{Premature, Skipped}},
		"after it":                        {change: acknowledged, pending: []Kind{Premature, Skipped}},
		"beside a worker that overstays":  {change: finishedLate, pending: []Kind{Premature, Unfinished}},
		"once it has come back":           {change: func(h *History) { acknowledged(h); h.retry(3, 20, 1).HandedBack = true }},
		"in a group without letters":      {func(h *History) { h.Groups[0].MaxRetries = 0 }, []Kind{Skipped}, []Kind{Premature}},
		"passed before it was a letter": {change: func(h *History) {
			h.Groups[0].Letters = []Letter{{Name: Name{"k", 3}, Digest: 3, Since: second(15), Attempts: 2, Unanswered: true}}
		}, certain: []Kind{Premature}},
	} {
		h := sound()
		resending(h)
		c.change(h)
		kinds := make(map[bool][]Kind)
		violations := Check(h)
		for _, v := range violations {
			kinds[v.Pending] = append(kinds[v.Pending], v.Kind)
		}
		for pending, want := range map[bool][]Kind{true: c.pending, false: c.certain} {
			if got := slices.Compact(slices.Sorted(slices.Values(kinds[pending]))); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
				t.Errorf("%s: with Pending %t, got %q, want %q: %v", name, pending, got, want, violations)
			}
		}
	}
}

func TestSharedSkips(t *testing.T) {
	skip := func(h *History) { h.share(true); h.skip(Kept); h.letter() }
	finished := func(h *History) { skip(h); h.Groups[0].Handlings[3].Failed = false }
	judge(t, cases{
		"of a message that a worker has": {finished, nil},
		"of one that was acknowledged":   {func(h *History) { finished(h); h.acknowledge() }, []Kind{Redelivered}},
		"of one that is on its way":      {func(h *History) { skip(h); h.retry(3, 7, 2) }, nil},
		"that is not heeded":             {func(h *History) { skip(h); h.retry(3, 7, 2).Failed = true; h.retry(3, 8, 3) }, []Kind{Unasked}},
	})
}

func TestAQueueMovesPastASlowCall(t *testing.T) {
	slow := func(h *History) {
		g := &h.Groups[0]
		g.Handlings[2].Ended, g.Handlings[3].Member, g.Commits = second(9), "n", nil
	}
	judge(t, cases{
		"concurrent": {func(h *History) { h.unordered(); slow(h) }, nil},
		"ordered":    {slow, []Kind{TwoOwners, Reordered}},
		"ordered, another key": {func(h *History) {
			slow(h)
			for _, name := range []*Name{&h.Sends[3].Name, &h.Final[3].Name, &h.Readers[0].Events[3].Read.Name, &h.Groups[0].Handlings[3].Read.Name} {
				name.Key = "other"
			}
		}, nil},
		"ordered, without keys": {func(h *History) { slow(h); h.Sends[2].Keyless, h.Sends[3].Keyless = true, true }, []Kind{TwoOwners}},
		"and takes it as well":  {func(h *History) { h.unordered(); slow(h); h.crash("m", 9); h.retry(2, 5, 1) }, []Kind{TwoLeases}},
	})
}

func TestCancellingByKey(t *testing.T) {
	cancel := func(h *History, after time.Duration) {
		s := &h.Sends[3]
		s.Fate, s.Receipt, s.Withdrawn = Unknown, nil, minute(3).Add(after)
	}
	judge(t, cases{
		"too late":            {func(h *History) { cancel(h, time.Second) }, nil},
		"in time":             {func(h *History) { cancel(h, -time.Second); h.vanish() }, nil},
		"fires even so":       {func(h *History) { cancel(h, -time.Second) }, []Kind{Unwanted}},
		"undone by a restore": {func(h *History) { cancel(h, -time.Second); h.Losses = blackout(minute(3)) }, nil},
	})
}
