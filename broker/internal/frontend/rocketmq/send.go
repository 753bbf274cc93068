package rocketmq

import (
	"cmp"
	"context"
	"math"
	"strings"
	"sync"
	"unsafe"

	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/replyto"
)

// fieldNames is those of a send's header, which has a long form and a short one.
type fieldNames struct {
	group, topic, defaultQueues, queue, sysFlag, bornAt, flag, properties, reconsumes, maxReconsumes, batch string
}

var (
	longNames = fieldNames{
		"producerGroup", "topic", "defaultTopicQueueNums", "queueId", "sysFlag", "bornTimestamp", "flag", "properties",
		"reconsumeTimes", "maxReconsumeTimes", "batch",
	}
	shortNames = fieldNames{"a", "b", "d", "e", "f", "g", "h", "i", "j", "l", "m"}
)

// sendRequest is a send while its handler runs. Its strings and bodies alias the request.
type sendRequest struct {
	*remoting.Request
	names   *fieldNames
	key     queueKey
	sysFlag int64
	sent    record.Sent
	// batched means that sent.Body is a list of messages.
	batched bool
	// count and size are of what it adds to a batch.
	count, size int
	message     record.Incoming
	// overdrawn is set if it was taken although a quota had no room for it.
	overdrawn bool
}

var sendRequests = sync.Pool{New: func() any { return new(sendRequest) }}

// loneBuilders are those of sendAlone. Their directories are large, so bundles do not keep them.
var loneBuilders = sync.Pool{New: func() any { return new(batch.Builder) }}

// forget lets go of the request, which the pool would otherwise keep in memory uncounted.
func (s *sendRequest) forget() {
	keys, headers := s.message.LookupKeys, s.message.Headers
	clear(keys[:cap(keys)])
	clear(headers[:cap(headers)])
	*s = sendRequest{}
	s.message.LookupKeys, s.message.Headers = keys, headers
}

func alias(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

func (a *Adapter) sendRoute(code remoting.RequestCode, names *fieldNames) remoting.Route {
	return remoting.Route{Code: code, Needs: remoting.OnTopic(auth.Send, names.topic), Inline: func(r *remoting.Request, reply remoting.Reply) {
		s := sendRequests.Get().(*sendRequest)
		s.Request, s.names = r, names
		if err := a.send(s, &reply); err != nil {
			reply.Fail(err)
		}
		if s.overdrawn {
			a.pauseReading(s)
		}
		s.forget()
		sendRequests.Put(s)
	}}
}

// send puts a send in the intake or hands it on, or returns why not.
func (a *Adapter) send(s *sendRequest, reply *remoting.Reply) error {
	if err := s.readHeader(); err != nil {
		return err
	}
	if record.Compressed(s.sysFlag) {
		release, err := a.inflate(s)
		defer release()
		if err != nil {
			return err
		}
	}
	if err := a.limitSend(s, reply); err != nil {
		return err
	}
	if _, ok := remoting.GroupOfTopic(s.key.topic); ok {
		return a.leaveToRetry(s, reply)
	}
	if !s.batched && strings.HasPrefix(alias(s.Bytes(s.names.group)), record.TraceProducers) {
		if items := record.SplitTrace(&s.sent); items != nil {
			s.sent.Body, s.batched = items, true
		}
	}
	if s.batched && len(s.sent.Body) > mergeBytes {
		return a.sendAlone(s, reply)
	}
	var park parking
	var err error
	if s.batched {
		err = s.checkBatch(a.Sender.MaxBody, func(*batch.Message) {})
	} else if err = s.message.Read(&s.sent, a.Sender.MaxBody); err == nil {
		if park, err = a.parkingOf(s); err == nil && s.message.MayAsk {
			err = s.message.MakeRequest(a.Sender.MaxBody, func(q record.Question) (replyto.Address, error) { return a.openRelay(s, reply, q) })
		}
		s.count, s.size = 1, s.message.Size
	}
	if err == nil {
		// The request's own body is counted already, and is let go once the intake has the copy.
		err = reply.Grow(max(bundleMemory(s.size)-len(s.Body), 0))
	}
	if err == nil {
		a.intake.add(s, *reply, park)
	}
	return err
}

// sendAlone takes a batch that is too large to share a bundle. So it is encoded as it is checked, outside the intake's lock.
func (a *Adapter) sendAlone(s *sendRequest, reply *remoting.Reply) error {
	// A message's unique key is stored twice, which its size in the request nearly makes up for.
	expected := min(len(s.sent.Body)+len(s.sent.Body)/8, a.Sender.MaxBody+batch.Slack)
	counted := max(bundleMemory(expected), len(s.Body))
	if err := reply.Grow(counted - len(s.Body)); err != nil {
		return err
	}
	builder := loneBuilders.Get().(*batch.Builder)
	defer loneBuilders.Put(builder)
	b := newBundle(s, parking{})
	b.begin(builder, expected)
	err := s.checkBatch(a.Sender.MaxBody, builder.Add)
	if err == nil {
		b.sealed = builder.Finish(batch.None)
		err = reply.Grow(max(cap(b.sealed)-counted, 0))
	}
	if err == nil {
		b.await(s, *reply)
		a.intake.addSealed(b)
	}
	return err
}

func (s *sendRequest) readHeader() error {
	queue, err1 := s.Int(s.names.queue)
	sysFlag, err2 := s.IntOr(s.names.sysFlag, 0)
	bornAt, err3 := s.IntOr(s.names.bornAt, 0)
	flag, err4 := s.IntOr(s.names.flag, 0)
	if err := cmp.Or(err1, err2, err3, err4); err != nil {
		return err
	}
	if queue > math.MaxInt32 {
		return remoting.Errorf(remoting.MessageIllegal, "no topic has a queue %d", queue)
	}
	// A negative queue leaves the choice to the broker.
	s.key, s.sysFlag = queueKey{topic: alias(s.Bytes(s.names.topic)), number: int(max(queue, 0))}, sysFlag
	s.sent = record.Sent{Flag: int32(flag), BornAt: bornAt, Properties: s.Bytes(s.names.properties), Body: s.Body}
	s.batched = remoting.RequestCode(s.Code) == remoting.SendBatchMessage || s.Bool(s.names.batch)
	return nil
}

// inflate decompresses the body, which is then valid until release is called.
func (a *Adapter) inflate(s *sendRequest) (release func(), err error) {
	inflater := a.inflaters.Take(s.sysFlag)
	s.sent.Body, err = inflater.Inflate(s.sysFlag, s.sent.Body, a.Sender.MaxBody)
	return inflater.Release, err
}

// each reads the messages of a batch send into s.message in turn.
func (s *sendRequest) each(maxBody int, use func() error) (err error) {
	item := record.Sent{BornAt: s.sent.BornAt}
	for rest := s.sent.Body; len(rest) > 0 && err == nil; {
		if rest, err = record.NextItem(rest, &item); err != nil {
			break
		}
		if err = s.message.Read(&item, maxBody); err == nil {
			err = use()
		}
	}
	return err
}

// checkBatch reads a batch before it enters the intake, since it is stored whole or not at all. It calls passed with each message.
func (s *sendRequest) checkBatch(maxBody int, passed func(*batch.Message)) error {
	s.count, s.size = 0, 0
	err := s.each(maxBody, func() error {
		s.count, s.size = s.count+1, s.size+s.message.Size
		switch {
		case s.message.Delayed() || s.message.Transactional:
			return remoting.Errorf(remoting.MessageIllegal, "a batch cannot hold delayed or transactional messages")
		case s.count > batch.MaxMessages || s.size+batchOverhead > maxBody+batch.Slack:
			return errcode.New(errcode.TooLarge, "a batch holds %d messages and %d bytes at most", batch.MaxMessages, maxBody+batch.Slack)
		}
		passed(&s.message.Message)
		return nil
	})
	if err == nil && s.count == 0 {
		return remoting.Errorf(remoting.MessageIllegal, "the batch is empty")
	}
	return err
}

func (a *Adapter) parkingOf(s *sendRequest) (parking, error) {
	m := &s.message
	switch half := m.Transactional || record.Prepared(s.sysFlag); {
	case half && m.Delayed():
		return parking{}, remoting.Errorf(remoting.MessageIllegal, "a transactional message cannot be delayed")
	case half:
		group := strings.Clone(cmp.Or(m.ProducerGroup, alias(s.Bytes(s.names.group))))
		if err := cmp.Or(names.ProducerGroup.Check(group), s.User.Group(auth.Send, group)); err != nil {
			return parking{}, err
		}
		// The first check may be due before the client's next heartbeat.
		return parking{producerGroup: group}, a.producers.note(s.Conn, s.User, group)
	case m.Delayed():
		return parking{due: m.Due(a.Log.Now().UnixMilli())}, nil
	}
	return parking{}, nil
}

// leaveToRetry hands a send to sendToRetry, which may wait, with its body decompressed.
func (a *Adapter) leaveToRetry(s *sendRequest, reply *remoting.Reply) error {
	if err := reply.Grow(max(len(s.sent.Body)-len(s.Body), 0)); err != nil {
		return err
	}
	names := s.names
	s.Body = s.sent.Body
	s.Go(*reply, func(ctx context.Context, r *remoting.Request) (remoting.Response, error) {
		return a.sendToRetry(ctx, r, names)
	})
	return nil
}

func (a *Adapter) sendToRetry(ctx context.Context, r *remoting.Request, names *fieldNames) (remoting.Response, error) {
	s := &sendRequest{Request: r, names: names}
	if err := s.readHeader(); err != nil {
		return remoting.Response{}, err
	}
	if s.batched || a.Consumers.SendToRetry == nil {
		return remoting.Response{}, remoting.Errorf(remoting.NotSupported, "topic %.130q does not take such a send", s.key.topic)
	}
	retry := &record.Retry{Topic: s.key.topic}
	var err1, err2 error
	retry.ReconsumeTimes, err1 = r.IntOr(names.reconsumes, 0)
	retry.MaxReconsumeTimes, err2 = r.IntOr(names.maxReconsumes, -1)
	if err := cmp.Or(err1, err2, retry.Read(&s.sent, a.Sender.MaxBody)); err != nil {
		return remoting.Response{}, err
	}
	if err := a.Consumers.SendToRetry(ctx, r, retry); err != nil {
		return remoting.Response{}, err
	}
	return remoting.Response{Fields: []remoting.Field{
		remoting.Text("msgId", a.StoreAddress.ID(parkedHandle)), remoting.Int("queueId", 0), remoting.Int("queueOffset", 0),
	}}, nil
}
