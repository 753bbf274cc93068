package errcode

import (
	"errors"
	"fmt"
	"io"
	"testing"
)

func TestAnErrorCrossesTheWire(t *testing.T) {
	sent := fmt.Errorf("send: %w", &Error{Code: NotLeader, Message: "n2 leads", Leader: "127.0.0.1:1"})
	got := From(ToWire(sent))
	if !errors.Is(got, NotLeader) || errors.Is(got, Busy) || got.Leader != "127.0.0.1:1" || got.Error() != "send: n2 leads" {
		t.Errorf("got %+v", got)
	}
	if got := From(ToWire(io.EOF)); got.Code != Internal {
		t.Errorf("an error without a code became %v", got.Code)
	}
}

func TestNoCodeIsBothSafeToRetryAndUncertain(t *testing.T) {
	for code := range Code(200) {
		if code.Retriable() && code.Uncertain() {
			t.Errorf("%v is both", code)
		}
	}
	if fromTheFuture := Code(199); !fromTheFuture.Uncertain() || !NotLeader.Retriable() || TooLarge.Retriable() || TooLarge.Uncertain() {
		t.Error("a code is in the wrong class")
	}
}
