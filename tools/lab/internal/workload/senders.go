package workload

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

const (
	// One message in keylessShare has no key, and may share a batch with those that have one.
	keylessShare = 4
	// A large body is sent once in largeShare turns.
	largeShare  = 50
	largeSender = "large"
	// keylessSuffix ends the name of an author that has no keys.
	keylessSuffix = "-keyless"
)

// sendFunc makes one send, and calls done with its result.
type sendFunc func(p *perigee.Producer, m *perigee.Message, done func(perigee.Receipt, error))

func sendAsync(p *perigee.Producer, m *perigee.Message, done func(perigee.Receipt, error)) {
	if err := p.SendAsync(context.Background(), m, done); err != nil {
		done(perigee.Receipt{}, err)
	}
}

// sendBriefly walks away from a send in the middle of most faults.
func sendBriefly(p *perigee.Producer, m *perigee.Message, done func(perigee.Receipt, error)) {
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
	defer cancel()
	done(p.Send(ctx, m))
}

// startSenders covers the three ways in which a send meets a fault: it is retried until it succeeds, the producer
// gives up on it, or the caller does.
func (w *Workload) startSenders(ctx context.Context) error {
	for _, sender := range []struct {
		name   string
		config perigee.ProducerConfig
		send   sendFunc
	}{
		{"patient", perigee.ProducerConfig{RequestTimeout: 600 * time.Millisecond}, sendAsync},
		{"impatient", perigee.ProducerConfig{RequestTimeout: 200 * time.Millisecond, DeliveryTimeout: 700 * time.Millisecond, Compression: perigee.Zstd}, sendAsync},
		{"blocking", perigee.ProducerConfig{Compression: perigee.LZ4}, sendBriefly},
	} {
		keyed, keyless := w.newAuthor(sender.name, Topic), w.newAuthor(sender.name+keylessSuffix, Topic)
		keyless.keyless = true
		err := w.startSender(ctx, sender.config, w.config.Pace.Send, func(p *perigee.Producer) {
			for i := 0; i < max(w.config.Burst, 1) && ctx.Err() == nil; i++ {
				author := keyed
				if keyless.random.IntN(keylessShare) == 0 {
					author = keyless
				}
				m, record := author.compose()
				sender.send(p, m, w.beginSend(record))
			}
		})
		if err != nil {
			return err
		}
	}
	if len(w.config.BrokerGroups) > 1 {
		if err := w.startKeylessSender(ctx); err != nil {
			return err
		}
	}
	if w.config.Uses.has(LargeBodies) {
		return w.startLargeSender(ctx)
	}
	return nil
}

// startKeylessSender makes batches that no key ties to their broker group, so that only their unknown outcome does.
func (w *Workload) startKeylessSender(ctx context.Context) error {
	author := w.newAuthor("only"+keylessSuffix, Topic)
	author.keyless = true
	return w.startSender(ctx, perigee.ProducerConfig{RequestTimeout: 300 * time.Millisecond}, keylessShare*w.config.Pace.Send, func(p *perigee.Producer) {
		m, record := author.compose()
		sendAsync(p, m, w.beginSend(record))
	})
}

func (w *Workload) startLargeSender(ctx context.Context) error {
	author := w.newAuthor(largeSender, Topic)
	author.large = true
	config := perigee.ProducerConfig{Compression: []perigee.Compression{0, perigee.LZ4}[w.config.Seed%2]}
	return w.startSender(ctx, config, largeShare*w.config.Pace.Send, func(p *perigee.Producer) {
		m, record := author.compose()
		w.beginSend(record)(p.Send(context.Background(), m))
	})
}

// startSender gives a producer of its own a turn after each pause, until ctx ends.
func (w *Workload) startSender(ctx context.Context, config perigee.ProducerConfig, pause time.Duration, turn func(*perigee.Producer)) error {
	producer, err := w.client.NewProducer(config)
	if err != nil {
		return err
	}
	w.senders.Go(func() {
		for sleep.For(ctx, pause) == nil {
			turn(producer)
		}
		_ = producer.Close(context.Background()) // every failure has gone to its callback
	})
	return nil
}

// beginSend records a send, and returns its callback.
func (w *Workload) beginSend(record history.Send) func(perigee.Receipt, error) {
	record.Ordered = !record.Keyless
	send := w.begin(record)
	return func(r perigee.Receipt, err error) {
		send.update(func(s *history.Send) {
			if s.Fate = fateOf(err); err == nil {
				s.Receipt = new(w.origin.placeOf(record.Topic, r))
			}
		})
	}
}
