package cli

import (
	"bufio"
	"bytes"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

// tally counts what is written to it.
type tally struct{ writes, lines int }

func (w *tally) Write(p []byte) (int, error) {
	w.writes, w.lines = w.writes+1, w.lines+bytes.Count(p, []byte("\n"))
	return len(p), nil
}

func TestReceiptsShareAWriteAndDoNotWaitForOtherSends(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out tally
		s := newSender(&app{json: true, out: bufio.NewWriterSize(&out, 64<<10)}, nil, sendOptions{})
		s.stop = func() {}
		s.pending.Add(201)
		receipt := func() (receiptJSON, string) { return receiptJSON{}, "" }
		want := func(written tally) {
			t.Helper()
			time.Sleep(receiptDelay)
			synctest.Wait()
			if out != written {
				t.Fatalf("the output has had %+v; want %+v", out, written)
			}
		}
		for line := range 100 {
			s.settle(1+line, nil, receipt)
		}
		want(tally{writes: 1, lines: 100})
		for line := range 100 {
			s.settle(101+line, nil, receipt)
		}
		s.settle(201, errors.New("refused"), nil)
		want(tally{writes: 2, lines: 200})
	})
}
