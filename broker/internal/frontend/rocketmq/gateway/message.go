package gateway

import (
	"bytes"
	"compress/gzip"
	"crypto/md5"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/grpc"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

// The headers that keep system properties, under the names that remoting's clients know them by.
const (
	deliveryHeader = "TIMER_DELIVER_MS"
	traceHeader    = "TRACE_CONTEXT"
)

var reserved = []string{
	record.Tags, record.Keys, record.UniqueKey, filter.JavaShardingKeyHeader, filter.GoShardingKeyHeader, deliveryHeader, traceHeader,
}

// incoming stores a message as remoting's front end would. grow is asked for the memory of a decompressed body.
func incoming(m *grpcwire.Message, maxBody int, grow func(bytes int64) error) (out perigee.Message, err error) {
	p := m.SystemProperties
	if out.Topic, err = topicOf(m.Topic); err != nil {
		return out, err
	}
	switch kind, delayed := p.GetMessageType(), p.GetDeliveryTimestamp() != nil; {
	case kind > grpcwire.MessageType_TRANSACTION || kind < 0:
		return out, errcode.New(errcode.Unsupported, "Perigee has no lite topics and no priorities")
	case delayed && (kind == grpcwire.MessageType_TRANSACTION || p.GetMessageGroup() != ""):
		return out, grpc.Illegal(grpcwire.Code_MESSAGE_PROPERTY_CONFLICT_WITH_TYPE, "a delayed message cannot be transactional or have a message group")
	case delayed && p.DeliveryTimestamp.CheckValid() != nil, !delayed && kind == grpcwire.MessageType_DELAY:
		return out, grpc.Illegal(grpcwire.Code_ILLEGAL_DELIVERY_TIME, "the message has no valid time of delivery")
	case len(p.GetKeys()) > record.MaxKeys:
		return out, grpc.Illegal(grpcwire.Code_ILLEGAL_MESSAGE_KEY, "the message has %d keys; the limit is %d", len(p.Keys), record.MaxKeys)
	}
	out.Key, out.Tag, out.Body = p.GetMessageGroup(), p.GetTag(), m.Body
	if born := p.GetBornTimestamp(); born.IsValid() {
		out.Time = born.AsTime()
	}
	out.LookupKeys = slices.DeleteFunc(append(slices.Clone(p.GetKeys()), p.GetMessageId()), func(key string) bool { return key == "" })
	keep := func(name, value string) {
		if value != "" {
			out.Headers = append(out.Headers, perigee.Header{Name: name, Value: value})
		}
	}
	keep(record.UniqueKey, p.GetMessageId())
	keep(filter.JavaShardingKeyHeader, out.Key)
	keep(traceHeader, p.GetTraceContext())
	if due := p.GetDeliveryTimestamp(); due != nil {
		keep(deliveryHeader, strconv.FormatInt(due.AsTime().UnixMilli(), 10))
	}
	own := len(out.Headers)
	for name, value := range m.UserProperties {
		if slices.Contains(reserved, name) {
			return out, grpc.Illegal(grpcwire.Code_ILLEGAL_MESSAGE_PROPERTY_KEY, "the property %s is RocketMQ's own", name)
		}
		out.Headers = append(out.Headers, perigee.Header{Name: name, Value: value})
	}
	slices.SortFunc(out.Headers[own:], func(a, b perigee.Header) int { return strings.Compare(a.Name, b.Name) })
	if p.GetBodyEncoding() == grpcwire.Encoding_GZIP {
		if err := grow(4 * int64(maxBody)); err != nil {
			return out, err
		}
		out.Body, err = inflate(m.Body, maxBody)
	}
	if err == nil && len(out.Body) > maxBody {
		err = errcode.New(errcode.TooLarge, "the body is over max_body, which is %d bytes", maxBody)
	}
	return out, err
}

// inflate stops one byte beyond limit.
func inflate(body []byte, limit int) ([]byte, error) {
	reader, err := gzip.NewReader(bytes.NewReader(body))
	if err == nil {
		body, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if err != nil {
		return nil, grpc.Illegal(grpcwire.Code_MESSAGE_CORRUPTED, "the body is not in gzip's format: %v", err)
	}
	return body, nil
}

// digestOf gives most clients MD5, which they all write alike. CRC-32 costs both ends less, but each writes it its own way.
func digestOf(body []byte, language string) *grpcwire.Digest {
	if language == "JAVA" {
		return &grpcwire.Digest{Type: grpcwire.DigestType_CRC32, Checksum: fmt.Sprintf("%X", crc32.ChecksumIEEE(body))}
	}
	return &grpcwire.Digest{Type: grpcwire.DigestType_MD5, Checksum: fmt.Sprintf("%X", md5.Sum(body))}
}

// outgoing cannot fail, since one bad message would stop its consumers for good. What is not UTF-8, and a header
// whose name is taken, is named in the property record.Omitted instead.
func outgoing(m *perigee.Received, language string) *grpcwire.Message {
	view := (&batch.Message{Key: m.Key, LookupKeys: m.LookupKeys, Headers: m.Headers}).View()
	keys, omitted := filter.KeysOf(&view), record.Omissions(nil)
	fits := func(name, value []byte) bool {
		ok := utf8.Valid(name) && utf8.Valid(value)
		if !ok {
			omitted.Add(name)
		}
		return ok
	}
	out, p := &grpcwire.Message{Topic: &grpcwire.Resource{Name: m.Topic}, Body: m.Body}, &grpcwire.SystemProperties{
		MessageType: grpcwire.MessageType_NORMAL, BodyEncoding: grpcwire.Encoding_IDENTITY,
		BodyDigest:    digestOf(m.Body, language),
		BornTimestamp: timestamppb.New(m.Time), StoreTimestamp: timestamppb.New(m.StoredAt),
		QueueId: int32(m.Queue), QueueOffset: &m.Offset, DeliveryAttempt: new(int32(m.Attempt)),
	}
	show := func(name, value []byte) {
		if out.UserProperties == nil {
			out.UserProperties = make(map[string]string)
		}
		out.UserProperties[string(name)] = string(value)
	}
	record.EachProperty(&view, &omitted, func(name, value []byte) {
		switch {
		case (string(name) == filter.JavaShardingKeyHeader || string(name) == filter.GoShardingKeyHeader) && string(value) == m.Key:
		case !fits(name, value):
		case string(name) == traceHeader:
			p.TraceContext = new(string(value))
		default:
			show(name, value)
		}
	})
	if text, delayed := out.UserProperties[deliveryHeader]; delayed {
		if due, err := strconv.ParseInt(text, 10, 48); err == nil {
			p.MessageType, p.DeliveryTimestamp = grpcwire.MessageType_DELAY, timestamppb.New(time.UnixMilli(due))
			delete(out.UserProperties, deliveryHeader)
		}
	}
	if m.Tag != "" && fits([]byte(record.Tags), []byte(m.Tag)) {
		p.Tag = &m.Tag
	}
	if m.Key != "" && fits([]byte(record.Keys), view.Key) {
		p.MessageType, p.MessageGroup = grpcwire.MessageType_FIFO, &m.Key
	}
	keys.Each(&view, func(key []byte) {
		if fits([]byte(record.Keys), key) {
			p.Keys = append(p.Keys, string(key))
		}
	})
	if len(keys.Unique) > 0 && fits([]byte(record.UniqueKey), keys.Unique) {
		p.MessageId = string(keys.Unique)
	} else {
		p.MessageId = strings.ToUpper(m.ID.String())
	}
	if len(omitted) > 0 {
		show([]byte(record.Omitted), omitted)
	}
	out.SystemProperties = p
	return out
}
