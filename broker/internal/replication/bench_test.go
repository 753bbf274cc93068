package replication

import (
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/storelib/engine"
)

type discard struct{}

func (discard) Apply(Entry) (int, error)             { return 0, nil }
func (discard) Snapshot() []byte                     { return nil }
func (discard) Knows(uint8) bool                     { return true }
func (discard) Restore(*engine.Engine, []byte) error { return nil }

// startDirect starts a group with the default settings and no forwarders, and returns its leader.
func startDirect(b *testing.B, replicas int) *Node[int] {
	configs := make([]Config, replicas)
	var peers []Peer
	for i := range configs {
		listener, err := rpc.Listen("127.0.0.1:0")
		must(b, err)
		configs[i] = Config{Dir: b.TempDir(), Node: fmt.Sprint(i), Listener: listener}
		peers = append(peers, Peer{configs[i].Node, listener.Addr().String()})
	}
	c := &cluster{TB: b}
	for _, config := range configs {
		config.Peers = peers
		node, err := Start(config, discard{})
		must(b, err)
		b.Cleanup(func() { must(b, node.Close()) })
		c.members = append(c.members, &member{Node: node})
	}
	return c.leader().Node
}

func BenchmarkPropose(b *testing.B) {
	for _, replicas := range []int{1, 3} {
		for _, load := range []struct{ size, callers int }{{128, 1}, {128, 64}, {128 << 10, 16}, {1 << 20, 8}} {
			b.Run(fmt.Sprintf("replicas=%d/bytes=%d/callers=%d", replicas, load.size, load.callers), func(b *testing.B) {
				leader := startDirect(b, replicas)
				term, _ := leader.Leading()
				proposal := Proposal{Command: 1, Data: make([]byte, load.size), Term: term} // an election fails the run
				b.SetBytes(int64(load.size))
				b.ReportAllocs()
				b.ResetTimer()
				var begun atomic.Int64
				var callers sync.WaitGroup
				for range load.callers {
					callers.Go(func() {
						for begun.Add(1) <= int64(b.N) {
							if _, err := leader.Propose(b.Context(), proposal); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				callers.Wait()
				b.StopTimer()
			})
		}
	}
}

// BenchmarkFailover measures from the moment that a leader's connections close to the next commit.
func BenchmarkFailover(b *testing.B) {
	c := newCluster(b, "abc")
	for _, m := range c.members {
		m.config.ElectionTimeout, m.config.Logger = 0, slog.New(slog.DiscardHandler)
	}
	c.start(c.members...)
	var outages []time.Duration
	for b.Loop() {
		c.write(1)
		c.converge()
		old := c.leader()
		began := time.Now()
		c.stop(old)
		c.write(1)
		outages = append(outages, time.Since(began))
		c.start(old)
	}
	slices.Sort(outages)
	b.ReportMetric(float64(outages[len(outages)/2].Milliseconds()), "median-ms")
	b.ReportMetric(float64(outages[len(outages)-1].Milliseconds()), "worst-ms")
}

func BenchmarkLoneStart(b *testing.B) {
	c := newCluster(b, "a")
	m := c.members[0]
	m.config.ElectionTimeout, m.config.Logger = 0, slog.New(slog.DiscardHandler)
	for b.Loop() {
		c.start(m)
		c.leader()
		b.StopTimer()
		c.stop(m)
		b.StartTimer()
	}
}
