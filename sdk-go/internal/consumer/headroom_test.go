package consumer

import (
	"runtime"
	"testing"
	"weak"
)

func TestHeadroomIsSharedAndGoesWithItsLastHolder(t *testing.T) {
	small := holdHeadroom(3 << 20)
	if got := cap(small.unused); got != 2<<20 {
		t.Errorf("a Prefetch of 3 MiB has a headroom of %d bytes", got)
	}
	large := holdHeadroom(1 << 30)
	if cap(large.unused) != headroomBytes || holdHeadroom(3<<20) != large {
		t.Errorf("the largest headroom has %d bytes, or is not shared", cap(large.unused))
	}
	left := weak.Make(large)
	if runtime.GC(); left.Value() != nil {
		t.Error("a headroom outlives its holders")
	}
}

func TestOnlyRepliesThatFillTheirBlockKeepIt(t *testing.T) {
	for size, want := range map[int]bool{0: false, 4000: false, 500 << 10: true, 520 << 10: false, 770 << 10: true, pullBytes: true, 1<<20 + 1: false} {
		if fillsBlock(size) != want {
			t.Errorf("for a reply of %d bytes, fillsBlock is %v", size, !want)
		}
	}
}
