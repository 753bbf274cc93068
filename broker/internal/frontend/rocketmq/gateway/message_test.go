package gateway

import (
	"bytes"
	"compress/gzip"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

func unbounded(int64) error { return nil }

func TestCompressedBodiesAreBounded(t *testing.T) {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	_, _ = writer.Write(make([]byte, 1000))
	writer.Close()
	m := &grpcwire.Message{
		Topic: &grpcwire.Resource{Name: "t"}, Body: packed.Bytes(), SystemProperties: &grpcwire.SystemProperties{BodyEncoding: grpcwire.Encoding_GZIP},
	}
	if got, err := incoming(m, 1000, unbounded); err != nil || len(got.Body) != 1000 {
		t.Errorf("got %d bytes and %v", len(got.Body), err)
	}
	if _, err := incoming(m, 999, unbounded); !errors.Is(err, errcode.TooLarge) {
		t.Errorf("got %v", err)
	}
}

// storable reports whether the SDK would send a message.
func storable(m perigee.Message) bool {
	_, err := (&batch.Message{Key: m.Key, Tag: m.Tag, LookupKeys: m.LookupKeys, Headers: m.Headers}).Check(0)
	return err == nil && !slices.ContainsFunc(m.Headers, func(h perigee.Header) bool { return strings.HasPrefix(h.Name, "perigee.") })
}

// FuzzMessage checks that what is taken comes back whole, and that any native message can be encoded or is marked.
func FuzzMessage(f *testing.F) {
	seed, _ := proto.Marshal(&grpcwire.Message{
		Topic: &grpcwire.Resource{Name: "t"}, UserProperties: map[string]string{"a": "1"}, Body: []byte("body"),
		SystemProperties: &grpcwire.SystemProperties{Tag: new("tag"), Keys: []string{"k"}, MessageId: "01", MessageGroup: new("g")},
	})
	f.Add(seed, "name", "\xff")
	f.Fuzz(func(t *testing.T, data []byte, name, value string) {
		var sent grpcwire.Message
		if proto.Unmarshal(data, &sent) != nil {
			return
		}
		stored, err := incoming(&sent, 1<<10, unbounded)
		if err != nil || !storable(stored) {
			return
		}
		got := outgoing(&perigee.Received{Message: stored}, "")
		was, is := sent.SystemProperties, got.SystemProperties
		if !maps.Equal(sent.UserProperties, got.UserProperties) || was.GetTag() != is.GetTag() || was.GetMessageGroup() != is.GetMessageGroup() {
			t.Errorf("sent %v, and got %v", &sent, got)
		}
		stored = perigee.Message{Key: name, Tag: value, Headers: []perigee.Header{{Name: "x" + name, Value: value}}}
		if !storable(stored) {
			return
		}
		native := outgoing(&perigee.Received{Message: stored}, "")
		if _, err := proto.Marshal(native); err != nil {
			t.Error(err)
		}
		if shown, ok := native.UserProperties["x"+name]; (!ok || shown != value) && native.UserProperties[record.Omitted] == "" {
			t.Errorf("the header is gone without a word: %v", native)
		}
	})
}
