package gateway

import (
	"context"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/grpc"
	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/internal/callers"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

const (
	// maxCheckers bounds the pairs of a user and a topic whose producers are asked about transactions.
	maxCheckers = 1024
	// askedAtOnce is how many producers get one check-back. Those that send no transactions ignore it.
	askedAtOnce = 3
)

type checkerKey struct {
	login callers.Login
	topic string
}

// checker stands for a user's producers of one topic. The protocol has no producer groups, so it is a transaction
// producer in the topic's own. It lives while a stream or a call uses it.
type checker struct {
	key checkerKey
	end context.CancelFunc
	// ready is closed once producer or err is set.
	ready    chan struct{}
	producer *perigee.TransactionProducer
	err      error

	// These are guarded by the gateway's lock. streams says whether each has begun a transaction.
	users   int
	streams map[*stream]bool
}

// hold and letGo need the lock.
func (g *Gateway) hold(key checkerKey) (*checker, error) {
	k := g.checkers[key]
	if k == nil {
		if len(g.checkers) == maxCheckers {
			return nil, errcode.New(errcode.LimitReached, "gRPC producers send to %d topics through this broker, which is the limit for transactions", maxCheckers)
		}
		k = &checker{key: key, ready: make(chan struct{}), streams: make(map[*stream]bool)}
		var ctx context.Context
		ctx, k.end = context.WithCancel(g.ctx)
		g.checkers[key] = k
		g.workers.Go(func() { g.runChecker(ctx, k) })
	}
	k.users++
	return k, nil
}

func (g *Gateway) letGo(k *checker) {
	if k.users--; k.users == 0 {
		g.dropChecker(k)
	}
}

func (g *Gateway) dropChecker(k *checker) {
	if k.end(); g.checkers[k.key] == k {
		delete(g.checkers, k.key)
	}
}

func (g *Gateway) runChecker(ctx context.Context, k *checker) {
	err := g.Callers.Use(ctx, k.key.login, func(ctx context.Context, sdk callers.Client) (err error) {
		k.producer, err = sdk.SDK.NewTransactionProducer(perigee.TransactionConfig{
			Group: names.TopicProducers + k.key.topic,
			Check: func(ctx context.Context, tx *perigee.Transaction) (perigee.Verdict, error) {
				return perigee.Undecided, g.ask(ctx, k, tx)
			},
		})
		if err != nil {
			return err
		}
		close(k.ready)
		<-ctx.Done()
		closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
		defer cancel()
		_ = k.producer.Close(closing)
		return nil
	})
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.dropChecker(k); err != nil {
		k.err = err
		close(k.ready)
	}
}

// answerFor has a stream get the check-backs of a topic.
func (g *Gateway) answerFor(s *stream, key checkerKey) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.attach(s, key)
}

func (g *Gateway) attach(s *stream, key checkerKey) {
	if k := s.checkers[key.topic]; k != nil && k == g.checkers[key] {
		return
	}
	if k, err := g.hold(key); err == nil { // else a half message is refused too
		s.checkers[key.topic], k.streams[s] = k, false
	}
}

// ask passes a check-back on. The answer comes as an EndTransaction, or not at all.
func (g *Gateway) ask(ctx context.Context, k *checker, tx *perigee.Transaction) (err error) {
	g.mu.Lock()
	streams := slices.Collect(maps.Keys(k.streams))
	if known := slices.DeleteFunc(slices.Clone(streams), func(s *stream) bool { return !k.streams[s] }); len(known) > 0 && tx.Checks <= 1 {
		streams = []*stream{known[chance.N(len(known))]}
	}
	g.mu.Unlock()
	message := outgoing(&perigee.Received{Message: tx.Message, Receipt: perigee.Receipt{StoredAt: tx.Began}}, "")
	message.SystemProperties.MessageType = grpcwire.MessageType_TRANSACTION
	command := &grpcwire.TelemetryCommand{Command: &grpcwire.TelemetryCommand_RecoverOrphanedTransactionCommand{
		RecoverOrphanedTransactionCommand: &grpcwire.RecoverOrphanedTransactionCommand{Message: message, TransactionId: tx.ID.String()},
	}}
	for _, s := range streams[:min(len(streams), askedAtOnce)] {
		err = errors.Join(err, s.write(ctx, command))
	}
	return err
}

// transacting runs work with the transaction producer of a topic. The caller's stream then gets its check-backs.
func (g *Gateway) transacting(ctx context.Context, c caller, topic string, work func(*perigee.TransactionProducer) error) error {
	client := clientOf(c.Call)
	g.mu.Lock()
	k, err := g.hold(checkerKey{client.login, topic})
	if s := g.streams[client]; s != nil && err == nil {
		g.attach(s, k.key)
		k.streams[s] = true
	}
	g.mu.Unlock()
	if err != nil {
		return err
	}
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.letGo(k)
	}()
	if err := await(ctx, k.ready); err != nil {
		return err
	}
	if k.err != nil {
		return k.err
	}
	return work(k.producer)
}

func (g *Gateway) begin(ctx context.Context, c caller, m *perigee.Message) (text string, err error) {
	err = g.transacting(ctx, c, m.Topic, func(p *perigee.TransactionProducer) error {
		id, err := p.Begin(ctx, m)
		if err == nil {
			text = id.String()
		}
		return err
	})
	return text, err
}

func (g *Gateway) endTransaction(ctx context.Context, c caller, r *grpcwire.EndTransactionRequest) (proto.Message, error) {
	topic, err := topicOf(r.Topic)
	if err != nil {
		return nil, err
	}
	id, err := perigee.ParseTransactionID(r.TransactionId)
	if err != nil {
		return nil, grpc.As(grpcwire.Code_INVALID_TRANSACTION_ID, err)
	}
	err = g.transacting(ctx, c, topic, func(p *perigee.TransactionProducer) error {
		switch r.Resolution {
		case grpcwire.TransactionResolution_COMMIT:
			return p.Commit(ctx, id)
		case grpcwire.TransactionResolution_ROLLBACK:
			return p.Rollback(ctx, id)
		}
		return nil
	})
	if errors.Is(err, errcode.MessageNotFound) {
		err = grpc.As(grpcwire.Code_INVALID_TRANSACTION_ID, err)
	}
	return done(), err
}
