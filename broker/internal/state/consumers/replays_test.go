package consumers

import "testing"

func TestTheOrderOfALetterAndAReplay(t *testing.T) {
	t.Parallel()
	// The letter is of time 100 and term 2.
	for name, c := range map[string]struct {
		replay       Replay
		after, maybe bool
	}{
		"no seek":                          {Replay{made: 50, madeTerm: 2}, false, false},
		"an earlier seek":                  {Replay{sought: 90}, false, false},
		"a later seek":                     {Replay{sought: 110}, true, true},
		"made anew":                        {Replay{made: 110, madeTerm: 2}, true, false},
		"made anew in a later term":        {Replay{madeTerm: 3}, true, false},
		"a checkpoint has the seek":        {Replay{unseenTerm: 2}, false, true},
		"that seek is of an earlier term":  {Replay{unseenTerm: 1}, false, false},
		"a seek since then is earlier too": {Replay{unseenTerm: 2, unseenBy: 90}, false, false},
	} {
		if after, maybe := c.replay.After(100, 2), c.replay.MaybeSoughtAfter(100, 2); after != c.after || maybe != c.maybe {
			t.Errorf("%s: after is %v, and maybe %v", name, after, maybe)
		}
	}
}

func TestACheckpointKeepsWhenASubscriptionWasMade(t *testing.T) {
	s := newShop(t, false)
	made := s.table.Replay("g", "", queue0, 0).made
	if err := s.table.Restore(nil, s.table.Snapshot()); err != nil {
		t.Fatal(err)
	}
	if r := s.table.Replay("g", "", queue0, 0); made == 0 || !r.After(made-1, r.madeTerm) || r.After(made, r.madeTerm) {
		t.Errorf("it was made at %d, and after a checkpoint is known as %+v", made, r)
	}
}
