package systems

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// kafkaBuffer is what a producer may have unacknowledged: the default of Kafka's own client, and of Perigee's.
const kafkaBuffer = 32 << 20

func (c kafkaClient) Producer(ctx context.Context, job traffic.Job) (traffic.Producer, error) {
	options := []kgo.Opt{
		kgo.DefaultProduceTopic(job.Topic.Name), kgo.RequiredAcks(kgo.AllISRAcks()), kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.MaxBufferedRecords(kafkaBuffer / job.Size), kgo.RecordDeliveryTimeout(patience),
		kgo.RecordPartitioner(kgo.UniformBytesPartitioner(1<<20, true, true, nil)),
	}
	if job.Topic.Style == traffic.Prompt {
		options = append(options, kgo.ProducerLinger(0))
	}
	conn, err := c.dial(ctx, options...)
	if err != nil {
		return nil, err
	}
	if _, _, err := conn.ProducerID(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	p := &kafkaProducer{conn: conn}
	p.records.New = func() any { return new(kgo.Record) }
	p.done = func(r *kgo.Record, err error) {
		if err != nil {
			failure := err // so that err is not allocated for every message
			p.failure.Store(&failure)
		}
		p.records.Put(r)
	}
	return p, nil
}

// kafkaProducer reuses its records, as franz-go's own benchmark does.
type kafkaProducer struct {
	conn    *kgo.Client
	records sync.Pool
	done    func(*kgo.Record, error)
	failure atomic.Pointer[error]
}

func (p *kafkaProducer) Put(ctx context.Context, key, body []byte) error {
	r := p.records.Get().(*kgo.Record)
	*r = kgo.Record{Key: key, Value: body}
	p.conn.Produce(ctx, r, p.done)
	return p.err()
}

func (p *kafkaProducer) err() error {
	if failure := p.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

func (p *kafkaProducer) Flush(ctx context.Context) error {
	if err := p.conn.Flush(ctx); err != nil {
		return err
	}
	return p.err()
}

func (p *kafkaProducer) Call(ctx context.Context, body []byte) error {
	return p.conn.ProduceSync(ctx, &kgo.Record{Value: body}).FirstErr()
}

func (p *kafkaProducer) Close() { p.conn.Close() }

func (c kafkaClient) Read(ctx context.Context, topic traffic.Topic, deliver traffic.DeliverFrom) error {
	conn, err := c.dial(ctx, kgo.ConsumeTopics(topic.Name), kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()), kgo.WithPools(new(recordPool)))
	if err != nil {
		return err
	}
	defer conn.Close()
	for more := true; more; {
		fetches := conn.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		fetches.EachRecord(func(r *kgo.Record) {
			more = deliver(int(r.Partition), r.Key, r.Value)
			r.Recycle()
		})
	}
	return nil
}

// recordPool is a kgo.PoolRecords.
type recordPool struct{ pool sync.Pool }

func (p *recordPool) GetRecords(n int) []kgo.Record {
	if records, ok := p.pool.Get().(*[]kgo.Record); ok && cap(*records) >= n {
		return *records
	}
	return make([]kgo.Record, n)
}

func (p *recordPool) PutRecords(records []kgo.Record) { p.pool.Put(&records) }
