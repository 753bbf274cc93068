//go:build unix

package rpc

import (
	"bytes"
	"context"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/perigeemq/perigee/proto/wire"
)

func TestAJoinedFieldArrivesAsItsPartsEndToEnd(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		arrived := make(chan []byte, 1)
		f := s.serve(t, "127.0.0.1:0", &echo{send: func(_ context.Context, req *wire.SendRequest) error {
			arrived <- req.Envelopes
			return nil
		}})
		noise := rand.NewChaCha8([32]byte{})
		for _, sizes := range [][]int{{}, {5}, {1, 2}, {minJoined - 2, 1}, {minJoined - 1, 1}, {23, 3 << 20, 0, 23, 1 << 20, 4}, slices.Repeat([]int{700}, 3000)} {
			var parts [][]byte
			for _, size := range sizes {
				parts = append(parts, make([]byte, size))
				_, _ = noise.Read(parts[len(parts)-1])
			}
			if err := f.send(Join(t.Context(), parts)); err != nil {
				t.Fatal(err)
			}
			if got, want := <-arrived, slices.Concat(parts...); !bytes.Equal(got, want) {
				t.Errorf("%d parts of %d bytes arrived as %d other bytes", len(parts), len(want), len(got))
			}
		}
	})
}
