package measure

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// Failovers is the time from kill -9 of the leader until a new send is acknowledged.
type Failovers struct {
	MedianMs float64   `json:"median_ms"`
	MaxMs    float64   `json:"max_ms"`
	EachMs   []float64 `json:"each_ms"`
	Sends    Sends     `json:"sends"`
}

// Failover kills the leader so many times, at least once.
func Failover(ctx context.Context, setup Setup, kills int) (result Failovers, err error) {
	r, err := setup.start(ctx)
	if err != nil {
		return result, err
	}
	defer r.close()
	t := r.startTraffic()
	defer t.stop()
	for range kills {
		if _, err := r.awaitSend(ctx, t); err != nil {
			return result, err
		}
		time.Sleep(mathrand.N(500 * time.Millisecond)) // so that kills do not keep step with the brokers' timers
		leader, _, err := r.leader(ctx)
		if err != nil {
			return result, err
		}
		killed := time.Now()
		leader.Kill()
		resumed, err := r.awaitSend(ctx, t)
		if err != nil {
			return result, err
		}
		result.EachMs = append(result.EachMs, milliseconds(resumed.Sub(killed)))
		if err := r.restart(ctx, leader); err != nil {
			return result, err
		}
	}
	sorted := slices.Sorted(slices.Values(result.EachMs))
	result.MedianMs, result.MaxMs, result.Sends = sorted[kills/2], sorted[kills-1], t.stop()
	return result, r.Crashes()
}

// Restarts is what rolling restarts did to sends.
type Restarts struct {
	Restarts       int   `json:"restarts"`
	LeaderRestarts int   `json:"of_which_leaders"`
	Sends          Sends `json:"sends"`
}

// RollingRestart stops each broker with SIGTERM and starts it again, so many times over.
func RollingRestart(ctx context.Context, setup Setup, passes int) (result Restarts, err error) {
	r, err := setup.start(ctx)
	if err != nil {
		return result, err
	}
	defer r.close()
	t := r.startTraffic()
	defer t.stop()
	for _, b := range slices.Repeat(r.Brokers(group), passes) {
		if _, err := r.awaitSend(ctx, t); err != nil {
			return result, err
		}
		if leader, _ := r.Leader(ctx, group); leader == b {
			result.LeaderRestarts++
		}
		b.Terminate()
		if err := r.restart(ctx, b); err != nil {
			return result, err
		}
		result.Restarts++
	}
	_, err = r.awaitSend(ctx, t)
	result.Sends = t.stop()
	return result, cmp.Or(err, r.Crashes())
}

// Endurance is what happened under full load.
type Endurance struct {
	Seconds float64 `json:"seconds"`
	// Elections is by how much the term rose.
	Elections         int64   `json:"elections"`
	Acknowledged      int64   `json:"acknowledged"`
	Failed            int64   `json:"failed"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	MiBPerSecond      float64 `json:"mib_per_second"`
}

// FullLoad sends bodies of a size as fast as they are taken, while retention keeps each log near retained bytes.
func FullLoad(ctx context.Context, setup Setup, duration time.Duration, size int, retained int64) (result Endurance, err error) {
	r, err := setup.start(ctx, fmt.Sprintf("--retention-bytes=%d", retained))
	if err != nil {
		return result, err
	}
	defer r.close()
	_, firstTerm, err := r.leader(ctx)
	if err != nil {
		return result, err
	}
	var acknowledged, failed atomic.Int64
	done := func(_ perigee.Receipt, err error) {
		if err != nil {
			failed.Add(1)
		} else {
			acknowledged.Add(1)
		}
	}
	m := perigee.Message{Topic: topic, Body: make([]byte, size)}
	rand.Read(m.Body)
	began := time.Now()
	for time.Since(began) < duration {
		for _, m.Key = range keys {
			if err := r.producer.SendAsync(ctx, &m, done); err != nil {
				return result, err
			}
		}
	}
	if err := r.producer.Close(ctx); err != nil {
		return result, err
	}
	result = Endurance{Seconds: time.Since(began).Seconds(), Acknowledged: acknowledged.Load(), Failed: failed.Load()}
	result.MessagesPerSecond = float64(result.Acknowledged) / result.Seconds
	result.MiBPerSecond = result.MessagesPerSecond * float64(size) / (1 << 20)
	_, lastTerm, err := r.leader(ctx)
	result.Elections = lastTerm - firstTerm
	return result, cmp.Or(err, r.Crashes())
}
