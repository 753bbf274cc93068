package consumer

import (
	"slices"
	"testing"

	"github.com/perigeemq/perigee/proto/wire"
)

func TestStreamsThatAReplyHadNoRoomForComeFirst(t *testing.T) {
	some := []*wire.StoredBatch{{}}
	for name, test := range map[string]struct {
		news []*wire.Pulled
		want []int32
	}{
		"no news":                  {nil, []int32{0, 1, 2, 3}},
		"full after the second":    {[]*wire.Pulled{{Cursor: 1, Batches: some}}, []int32{2, 3, 0, 1}},
		"a batch that did not fit": {[]*wire.Pulled{{Cursor: 0, Batches: some}, {Cursor: 3}}, []int32{3, 0, 1, 2}},
		"a long scan in vain":      {[]*wire.Pulled{{Cursor: 0}}, []int32{1, 2, 3, 0}},
	} {
		var l link
		for queue := range int32(4) {
			l.streams = append(l.streams, &stream{cursor: wire.Cursor{Queue: queue}})
		}
		l.servedGoLast(&pull{streams: slices.Clone(l.streams)}, test.news)
		var got []int32
		for _, s := range l.streams {
			got = append(got, s.cursor.Queue)
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: the next order is %v, not %v", name, got, test.want)
		}
	}
}
