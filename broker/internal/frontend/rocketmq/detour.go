package rocketmq

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
)

const (
	// maxDetours bounds the topics that are on a detour at once.
	maxDetours = 1024
	// detourPatience is how long a send is tried again. It leaves a client, which waits 3 s, time to try elsewhere.
	detourPatience = 2 * time.Second
	detourPause    = 20 * time.Millisecond
)

// detour is one topic's bundles that could not be stored here at once: the topic has to be created, is being
// moved or has left, or another replica leads. A client learns of none of that until it asks for its route
// again, up to 30 s later, so the broker sees its sends through. Other topics do not wait for them.
type detour struct {
	topic   string
	waiting []*bundle // under detours.mu
}

type detours struct {
	mu      sync.Mutex
	byTopic map[string]*detour
	// idle is kept because the log remembers each writer for ten minutes.
	idle []*writer
}

// divert takes a bundle if it must, or if earlier bundles of its topic are on a detour, and reports whether it did.
func (a *Adapter) divert(b *bundle, must bool) bool {
	all := &a.detours
	all.mu.Lock()
	defer all.mu.Unlock()
	switch d := all.byTopic[b.topic]; {
	case d != nil:
		d.waiting = append(d.waiting, b)
	case !must:
		return false
	case len(all.byTopic) == maxDetours:
		b.fail(errcode.New(errcode.Busy, "sends to %d topics are waiting for a leader or a layout, which is the limit", maxDetours))
	default:
		d = &detour{topic: b.topic, waiting: []*bundle{b}}
		all.byTopic[d.topic] = d
		var w *writer
		if last := len(all.idle) - 1; last >= 0 {
			w, all.idle = all.idle[last], all.idle[:last]
		} else {
			w = a.newWriter()
		}
		a.workers.Go(func() { w.follow(d) })
	}
	return true
}

// follow delivers a detour's bundles, and ends it once there are none.
func (w *writer) follow(d *detour) {
	for all := &w.detours; ; {
		all.mu.Lock()
		n := roundOf(d.waiting)
		round := slices.Clone(d.waiting[:n])
		if d.waiting = slices.Delete(d.waiting, 0, n); n == 0 {
			delete(all.byTopic, d.topic)
			all.idle = append(all.idle, w)
		}
		all.mu.Unlock()
		if n == 0 {
			return
		}
		w.deliver(d.topic, round)
	}
}

// deliver answers every bundle of a round. It repeats only what is known not to have been stored.
func (w *writer) deliver(topic string, round []*bundle) {
	for {
		ctx, cancel := context.WithTimeout(w.ctx, callTimeout)
		failed := w.attempt(ctx, topic, round)
		cancel()
		round = slices.DeleteFunc(failed, func(b *bundle) bool {
			hopeless := !elsewhere(b.err) && errcode.RetryAfter(b.err) == 0 || time.Since(b.began) > detourPatience || w.ctx.Err() != nil
			if hopeless {
				b.fail(b.err)
			}
			return hopeless
		})
		if len(round) == 0 {
			return
		}
		_ = sleep.For(w.ctx, detourPause)
	}
}

// attempt returns the bundles that were not stored.
func (w *writer) attempt(ctx context.Context, name string, round []*bundle) (failed []*bundle) {
	refuse := func(bundles []*bundle, err error) {
		for _, b := range bundles {
			b.err, failed = err, append(failed, b)
		}
	}
	topic, err := w.topicForSend(ctx, name, round[0])
	if err != nil {
		refuse(round, err)
		return failed
	}
	// A caller's right to one producer group is no right to another's, and a timer is its sender's.
	type batchKey struct {
		group  string
		caller caller
	}
	own, last := w.Topics.Group(), round[len(round)-1].caller
	byKey := make(map[batchKey][]*bundle)
	for _, b := range round {
		b.to = destinationOf(topic, own, b.number)
		key := batchKey{b.to.group, last}
		if b.parked() {
			key.caller = b.caller
			if b.producerGroup != "" && b.to.group != own { // the client would end the transaction here
				refuse([]*bundle{b}, errcode.New(errcode.NoBroker, "topic %s has left broker group %s; the client learns that within 30 s", name, own))
				continue
			}
		}
		byKey[key] = append(byKey[key], b)
	}
	for key, bundles := range byKey {
		if to, err := w.peers.leaderOf(ctx, key.group, key.caller); err != nil {
			refuse(bundles, err)
		} else {
			failed = append(failed, w.store(ctx, to, bundles)...)
		}
	}
	return failed
}

// topicForSend creates a missing topic, if the cluster lets producers do so.
func (a *Adapter) topicForSend(ctx context.Context, name string, first *bundle) (*topics.Topic, error) {
	topic := a.Topics.Named(name)
	if topic == nil {
		err := a.autoCreate(ctx, name, first)
		if topic = a.Topics.Named(name); topic == nil {
			return nil, cmp.Or[error](err, errcode.New(errcode.TopicNotReady, "this broker has not yet heard of topic %s", name))
		}
	}
	if topic.Successor != nil {
		return nil, errcode.New(errcode.NoBroker, "topic %s has migrated to another cluster; give the client that cluster's NameServers", name)
	}
	return topic, nil
}
