package record

import (
	"iter"
	"math"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
)

// levels has the delay of each level, from 1.
var levels = [...]time.Duration{
	time.Second, 5 * time.Second, 10 * time.Second, 30 * time.Second,
	time.Minute, 2 * time.Minute, 3 * time.Minute, 4 * time.Minute, 5 * time.Minute, 6 * time.Minute, 7 * time.Minute,
	8 * time.Minute, 9 * time.Minute, 10 * time.Minute, 20 * time.Minute, 30 * time.Minute, time.Hour, 2 * time.Hour,
}

// LevelDelay returns the delay of one of RocketMQ's levels: none below 1, and the longest above the last.
func LevelDelay(level int64) time.Duration {
	if level < 1 {
		return 0
	}
	return levels[min(level, int64(len(levels)))-1]
}

// Sent is a message as a client sends it.
type Sent struct {
	Flag int32
	// BornAt is in Unix milliseconds.
	BornAt     int64
	Properties []byte
	// Body is not compressed.
	Body []byte
}

// Incoming is a message from a client, and what its properties ask of the broker.
type Incoming struct {
	batch.Message
	// Size is an upper bound on what it adds to a batch.
	Size      int
	UniqueKey string
	// DelayLevel is zero if there is none.
	DelayLevel int64
	// DelayMs and DeliverAt, in Unix milliseconds, are a timer.
	DelayMs, DeliverAt int64
	// Transactional marks a half message of ProducerGroup.
	Transactional bool
	ProducerGroup string
	// MayAsk is set if it has a ReplyToClient.
	MayAsk bool

	// keys is KEYS as it was sent.
	keys string
}

// Delayed reports whether the message asks to wait.
func (in *Incoming) Delayed() bool { return in.DelayLevel > 0 || in.DelayMs > 0 || in.DeliverAt > 0 }

// Due returns when a delayed message is to enter its queue, in Unix milliseconds.
func (in *Incoming) Due(now int64) int64 {
	switch {
	case in.DelayLevel > 0:
		return now + LevelDelay(in.DelayLevel).Milliseconds()
	case in.DelayMs > 0:
		return now + min(in.DelayMs, math.MaxInt64-now)
	}
	return in.DeliverAt
}

// Prepared reports whether a send's sysFlag marks a half message.
func Prepared(sysFlag int64) bool { return sysFlag&sysTransaction == sysPrepared }

func illegal(format string, args ...any) error {
	return errcode.New(errcode.MalformedBatch, format, args...)
}

// Read translates a message into in, whose lists it uses again, and checks it against every limit. Strings
// and the body alias those of sent.
func (in *Incoming) Read(sent *Sent, maxBody int) error {
	if len(sent.Properties) > MaxProperties {
		return errcode.New(errcode.TooLarge, "properties of %d bytes are over the limit of %d", len(sent.Properties), MaxProperties)
	}
	return in.read(sent, maxBody)
}

func (in *Incoming) read(sent *Sent, maxBody int) error {
	in.Begin(sent.BornAt, sent.Body)
	for name, value := range sentProperties(sent.Properties) {
		if err := in.Take(name, value); err != nil {
			return err
		}
	}
	if sent.Flag != 0 {
		in.Headers = append(in.Headers, batch.Header{Name: flagHeader, Value: strconv.Itoa(int(sent.Flag))})
	}
	return in.Finish(maxBody)
}

// sentProperties yields strings that alias encoded. Like RocketMQ, it passes over a property with no name or no value.
func sentProperties(encoded []byte) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for rest := unsafe.String(unsafe.SliceData(encoded), len(encoded)); rest != ""; {
			property := rest
			if end := strings.IndexByte(rest, valueEnd); end >= 0 {
				property, rest = rest[:end], rest[end+1:]
			} else {
				rest = ""
			}
			if end := strings.IndexByte(property, nameEnd); end > 0 && end+1 < len(property) && !yield(property[:end], property[end+1:]) {
				return
			}
		}
	}
}

// Begin starts a message that was born at a time in Unix milliseconds. Take and then Finish follow.
func (in *Incoming) Begin(bornAt int64, body []byte) {
	keys, headers := in.LookupKeys[:0], in.Headers[:0]
	*in = Incoming{} // in place: one that is built aside has to be copied
	in.LookupKeys, in.Headers, in.Time, in.Body = keys, headers, bornAt, body
}

// MaxKeys is how many of KEYS become look-up keys. The last place is the unique key's.
const MaxKeys = batch.MaxLookupKeys - 1

// Finish checks the message against every limit.
func (in *Incoming) Finish(maxBody int) (err error) {
	if in.keys != "" {
		in.splitKeys()
	}
	if in.UniqueKey != "" {
		in.LookupKeys = append(in.LookupKeys, in.UniqueKey)
	}
	in.Size, err = in.Check(maxBody)
	return err
}

func (in *Incoming) splitKeys() {
	whole := true
	for key := range strings.SplitSeq(in.keys, " ") {
		if len(key) > batch.MaxKey || key != "" && len(in.LookupKeys) == MaxKeys {
			whole = false
		} else if key != "" {
			in.LookupKeys = append(in.LookupKeys, key)
		}
	}
	if !whole {
		in.Headers = append(in.Headers, batch.Header{Name: filter.AllKeysHeader, Value: in.keys})
	}
}

// Take adds a property, whose name and value are not empty.
func (in *Incoming) Take(name, value string) (err error) {
	switch name {
	case Tags:
		in.Tag = value
	case Keys:
		in.keys = value
	case "TIMER_DEL_UNIQKEY":
		return errcode.New(errcode.Unsupported, "Perigee does not support cancelling a timer by TIMER_DEL_UNIQKEY")
	case Transactional:
		in.Transactional = value == "true"
	case ProducerGroup:
		in.ProducerGroup = value
	case "WAIT", "MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", Region:
		// A client's notes to itself, one about a flush that it cannot choose here, and the broker's own.
	default:
		err = in.heed(name, value)
		in.Headers = append(in.Headers, batch.Header{Name: name, Value: value})
	}
	return err
}

// heed takes note of a property that is also kept as a header.
func (in *Incoming) heed(name, value string) (err error) {
	switch name {
	case ReplyToClient:
		in.MayAsk = true
	case UniqueKey:
		in.UniqueKey = value
	case filter.GoShardingKeyHeader, filter.JavaShardingKeyHeader:
		in.Key = value
	case "DELAY":
		in.DelayLevel, err = number(name, value)
	case "TIMER_DELIVER_MS":
		in.DeliverAt, err = number(name, value)
	case "TIMER_DELAY_MS":
		in.DelayMs, err = number(name, value)
	case "TIMER_DELAY_SEC":
		in.DelayMs, err = number(name, value)
		in.DelayMs = min(max(in.DelayMs, 0), math.MaxInt64/1000) * 1000
	default:
		if strings.HasPrefix(name, systemPrefix) {
			return illegal("the property %.40q starts with %q, which is kept for the broker", name, systemPrefix)
		}
	}
	return err
}

func number(name, value string) (int64, error) {
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil {
		return 0, illegal("the property %s is %.30q, which is not a number", name, value)
	}
	return n, nil
}

// NextItem splits the first message from the body of a batch send. It leaves BornAt, which is the request's.
//
//	i32 size | i32 magic | i32 CRC | i32 flag | i32 size, body | i16 size, properties
//
// Clients send the magic and the CRC as zero.
func NextItem(items []byte, sent *Sent) (rest []byte, err error) {
	const bodyAt, fixed = 20, 22
	if len(items) < fixed {
		return nil, illegal("malformed batch: %d bytes are too few for a message", len(items))
	}
	size, body := uint64(be.Uint32(items)), uint64(be.Uint32(items[16:]))
	if size > uint64(len(items)) || body+fixed > size || body+fixed+uint64(be.Uint16(items[bodyAt+body:])) != size {
		return nil, illegal("malformed batch: the sizes in a message do not add up")
	}
	sent.Flag, sent.Body, sent.Properties = int32(be.Uint32(items[12:])), items[bodyAt:bodyAt+body], items[fixed+body:size]
	return items[size:], nil
}

// Retry is a message that a consumer sends to its group's retry or dead-letter topic, as it does when it
// cannot hand the message back. RetryTopic and OriginID are among its headers.
type Retry struct {
	Incoming
	// Topic is that of the send.
	Topic string
	// MaxReconsumeTimes is negative if the request has none. The Go client always sends zero for both.
	ReconsumeTimes, MaxReconsumeTimes int64
}

// Read is that of Incoming, but for the limit on properties: the client has added its own to those that it was given.
func (r *Retry) Read(sent *Sent, maxBody int) error { return r.read(sent, maxBody) }
