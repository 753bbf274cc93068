package rocketmq

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func uniqueKey(number int) string { return fmt.Sprintf("%032X", number) }

// javaBatch is the body of a batch send. Its messages have the unique keys of the numbers from first on.
func javaBatch(first, count, size int, moreProperties string) (items []byte) {
	be := binary.BigEndian
	for i := range count {
		properties := "UNIQ_KEY\x01" + uniqueKey(first+i) + "\x02WAIT\x01true\x02" + moreProperties
		items = append(be.AppendUint32(items, uint32(22+size+len(properties))), make([]byte, 12)...)
		items = append(be.AppendUint32(items, uint32(size)), make([]byte, size)...)
		items = append(be.AppendUint16(items, uint16(len(properties))), properties...)
	}
	return items
}

func (r rawReader) appendBatchSend(frames []byte, opaque int, items []byte) []byte {
	return remoting.AppendRequest(frames, remoting.Binary, remoting.SendBatchMessage, int32(opaque), r.fields(rawFields{"b": r.scene.name, "e": "0"}, nil), items)
}

func TestLargeAndSmallBatchesKeepTheirOrder(t *testing.T) {
	t.Parallel()
	s := ownScene(t, perigeetest.Config{}, 1)
	r, counts, total := s.rawReader(), slices.Repeat([]int{1, 700, 2, 3, 2500, 400}, 3), 0

	// A large batch is refused whole for its last message.
	for _, bad := range [][]byte{javaBatch(0, 1, 1, "DELAY\x013\x02"), {0}} {
		r.call(remoting.MessageIllegal, remoting.SendBatchMessage, rawFields{"b": s.name, "e": "0"}, append(javaBatch(0, 700, 128, ""), bad...))
	}
	var frames []byte
	for i, count := range counts {
		frames, total = r.appendBatchSend(frames, i, javaBatch(total, count, 128, "")), total+count
	}
	_, err := r.conn.Write(frames)
	s.Must(err)
	var ids []string
	for range counts {
		reply := r.read()
		r.expect(reply, "queueOffset", int64(len(ids)))
		ids = append(ids, strings.Split(reply.Text("msgId"), ",")...)
	}
	if len(ids) != total {
		t.Fatalf("%d messages got %d ids", total, len(ids))
	}
	for next := 0; next < total; {
		for _, m := range primitive.DecodeMessage(r.pull(remoting.Success, next, total).Body) {
			if m.MsgId != uniqueKey(next) || m.OffsetMsgId != ids[next] || len(m.Body) != 128 {
				t.Fatalf("message %d, whose id is %s, came as %v", next, ids[next], m)
			}
			next++
		}
	}
	found := r.ask(remoting.Success, remoting.QueryMessage, rawFields{"key": uniqueKey(2000), "maxNum": "9"})
	if got := primitive.DecodeMessage(found.Body); len(got) != 1 || got[0].QueueOffset != 2000 {
		t.Errorf("a look-up found %v", got)
	}
}

// BenchmarkBulk is the broker's side of the Java client's batches and pulls, with a client that costs little. An
// operation is one message.
func BenchmarkBulk(b *testing.B) {
	const batchBytes, inFlight = 256 << 10, 4
	for _, size := range []int{128, 1024} {
		s, count, stored := newScene(b, startBed(b, perigeetest.Config{}), 1), batchBytes/size, 0
		b.Run(fmt.Sprint("send ", size), func(b *testing.B) {
			r := rawReader{dialRaw(b, s.Leader("a").RocketMQAddr(), nil), s}
			frame := r.appendBatchSend(nil, 0, javaBatch(0, count, size, ""))
			for sent, answered := 0, 0; answered < b.N; {
				if sent < b.N && sent-answered < inFlight*count {
					_, err := r.conn.Write(frame)
					fixture.Must(b, err)
					sent += count
				} else if reply := r.read(); reply.Code == 0 {
					answered, stored = answered+count, stored+count
				} else {
					b.Fatalf("%s", reply.Remark)
				}
			}
		})
		for _, atOnce := range []int{32, 8192} {
			b.Run(fmt.Sprint("pull ", size, " by ", atOnce), func(b *testing.B) {
				r := rawReader{dialRaw(b, s.Leader("a").RocketMQAddr(), nil), s}
				for read := 0; read < b.N; {
					read += r.skipPull(read%stored, atOnce)
				}
			})
		}
	}
}

// skipPull returns how many messages a pull gave, and keeps none of them.
func (r rawReader) skipPull(offset, count int) int {
	be := binary.BigEndian
	_, err := r.conn.Write(remoting.AppendRequest(nil, remoting.Binary, remoting.PullMessage, 0, r.fields(rawFields{
		"topic": r.scene.name, "consumerGroup": r.scene.name, "queueId": "0", "sysFlag": "4", "subscription": "*",
		"queueOffset": strconv.Itoa(offset), "maxMsgNums": strconv.Itoa(count),
	}, nil), nil))
	fixture.Must(r.t, err)
	prefix, err := r.replies.Peek(8)
	fixture.Must(r.t, err)
	size, head := 4+int(be.Uint32(prefix)), make([]byte, 8+be.Uint32(prefix[4:])&(1<<24-1))
	_, err = io.ReadFull(r.replies, head)
	fixture.Must(r.t, err)
	_, err = r.replies.Discard(size - len(head))
	fixture.Must(r.t, err)
	be.PutUint32(head, uint32(len(head)-4))
	var reply remoting.Frame
	fixture.Must(r.t, reply.Parse(head))
	return int(fixture.Get(reply.Int("nextBeginOffset"))(r.t)) - offset
}
