package record

import (
	"bytes"
	"compress/zlib"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
)

var place = Place{Topic: "t", Queue: 2, Offset: 3, Handle: 4, StoredAt: 6, ReconsumeTimes: 7, StoreAddress: StoreAddress{AddrPort: netip.MustParseAddrPort("10.0.0.1:258")}}

// recordOf stores a message as the broker would, and returns its record and the properties in that.
func recordOf(t *testing.T, m *batch.Message) (record []byte, properties string) {
	t.Helper()
	return recordAt(t, &place, m)
}

const region = "MSG_REGION=DefaultRegion;"

func recordAt(t *testing.T, place *Place, m *batch.Message) (record []byte, properties string) {
	t.Helper()
	var builder batch.Builder
	builder.Reset(nil, 1)
	builder.Add(m)
	b, err := batch.Validate(builder.Finish(batch.None), batch.DefaultMaxBody)
	if err != nil {
		t.Fatal(err)
	}
	r, _ := b.Messages()
	r.Next()
	record = Append(nil, place, &r.View)
	at := 88 + int(be.Uint32(record[84:]))
	at += 1 + int(record[at])
	if size := int(int16(be.Uint16(record[at:]))); int(be.Uint32(record)) != len(record) || at+2+size != len(record) {
		t.Fatalf("a record of %d bytes claims %d, and %d of properties", len(record), be.Uint32(record), size)
	}
	return record, string(record[at+2:])
}

// separated writes properties legibly.
var separated = strings.NewReplacer("=", "\x01", ";", "\x02").Replace

func TestGoldenRecord(t *testing.T) {
	var in Incoming
	if err := in.Read(&Sent{Flag: -2, BornAt: 5, Properties: []byte(separated("TAGS=x;")), Body: []byte("a")}, 100); err != nil {
		t.Fatal(err)
	}
	record, _ := recordOf(t, &in.Message)
	const want = "0000007d" + "daa320a7" + "68b7be43" + "00000002" + "fffffffe" + "0000000000000003" + "0000000000000004" + "00000000" +
		"0000000000000005" + "0000000000000000" + "0000000000000006" + "0a00000100000102" + "00000007" + "0000000000000000" +
		"00000001" + "61" + "01" + "74" + "0020" + "54414753017802" + "4d53475f524547494f4e01" + "44656661756c74526567696f6e02"
	if got := hex.EncodeToString(record); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if id := place.StoreAddress.ID(255); id != "0A0000010000010200000000000000FF" {
		t.Errorf("the id is %s", id)
	}
	if id := (StoreAddress{AddrPort: netip.MustParseAddrPort("[::1]:1")}).ID(0); len(id) != 56 {
		t.Errorf("the id with IPv6 is %s", id)
	}
}

func TestEachMessageOfABatchHasItsOwnID(t *testing.T) {
	const first, count = 1<<32 - 300, 600
	var want []string
	for i := range int64(count) {
		want = append(want, fmt.Sprintf("0A00000100000102%016X", first+i))
	}
	if got := string(place.StoreAddress.AppendIDs([]byte("x"), first, count)); got != "x"+strings.Join(want, ",") {
		t.Errorf("got %s", got)
	}
}

func TestAMessageKeepsItsOwnRegion(t *testing.T) {
	if _, got := recordOf(t, &batch.Message{Headers: []batch.Header{{Name: Region, Value: "north"}}}); got != separated("MSG_REGION=north;") {
		t.Errorf("got %q", got)
	}
}

func TestPropertiesComeBackAsSent(t *testing.T) {
	var in Incoming
	sent := separated("TAGS=x;UNIQ_KEY=U;KEYS=a  b;WAIT=true;DELAY=3;SHARDING_KEY=s;colour=red;empty=;junk")
	if err := in.Read(&Sent{Properties: []byte(sent)}, 100); err != nil {
		t.Fatal(err)
	}
	if in.Key != "s" || !slices.Equal(in.LookupKeys, []string{"a", "b", "U"}) || in.Due(1) != 10_001 {
		t.Errorf("got %+v", in)
	}
	if _, got := recordOf(t, &in.Message); got != separated("TAGS=x;UNIQ_KEY=U;KEYS=a b;DELAY=3;SHARDING_KEY=s;colour=red;"+region) {
		t.Errorf("got %q", got)
	}
}

func TestInflate(t *testing.T) {
	plain := bytes.Repeat([]byte("abc"), 100_000)
	for name, codec := range map[string]struct {
		sysFlag int64
		open    func(io.Writer) io.WriteCloser
	}{
		"unnamed": {0x001, func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) }},
		"lz4":     {0x101, func(w io.Writer) io.WriteCloser { return lz4.NewWriter(w) }},
		"zstd":    {0x201, func(w io.Writer) io.WriteCloser { e, _ := zstd.NewWriter(w); return e }},
		"zlib":    {0x301, func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) }},
	} {
		var packed bytes.Buffer
		w := codec.open(&packed)
		if _, err := w.Write(plain); errors.Join(err, w.Close()) != nil {
			t.Fatal(name, err)
		}
		var f Inflater
		if _, err := f.Inflate(codec.sysFlag, packed.Bytes(), len(plain)-1); !errors.Is(err, errcode.TooLarge) {
			t.Errorf("%s: a body over the limit gave %v", name, err)
		}
		if _, err := f.Inflate(codec.sysFlag, packed.Bytes()[:packed.Len()/2], len(plain)); !errors.Is(err, errcode.MalformedBatch) {
			t.Errorf("%s: half a body gave %v", name, err)
		}
		if got, err := f.Inflate(codec.sysFlag, packed.Bytes(), len(plain)); err != nil || !bytes.Equal(got, plain) {
			t.Errorf("%s: got %d bytes and %v", name, len(got), err)
		}
	}
}

func TestAnInflaterStaysWithinItsMemory(t *testing.T) {
	const limit = 1 << 20
	plain := make([]byte, 40<<20)
	for sysFlag, open := range map[int64]func(io.Writer) io.WriteCloser{
		0x101: func(w io.Writer) io.WriteCloser {
			e := lz4.NewWriter(w)
			_ = e.Apply(lz4.LegacyOption(true)) // which has the largest blocks
			return e
		},
		0x201: func(w io.Writer) io.WriteCloser { e, _ := zstd.NewWriter(w, zstd.WithWindowSize(maxWindow)); return e },
		0x301: func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
	} {
		var packed bytes.Buffer
		w := open(&packed)
		if _, err := w.Write(plain); errors.Join(err, w.Close()) != nil {
			t.Fatal(sysFlag, err)
		}
		inflaters, most := NewInflaters(0, limit), int64(limit+decoderMemory)
		if codecOf(sysFlag) == codecLZ4 {
			most = limit + lz4Memory
		}
		before := liveHeap()
		for range 3 {
			f := inflaters.Take(sysFlag)
			if _, err := f.Inflate(sysFlag, packed.Bytes(), limit); !errors.Is(err, errcode.TooLarge) {
				t.Errorf("%#x: %v", sysFlag, err)
			}
			f.Release()
		}
		if held := liveHeap() - before; held < limit || held > most {
			t.Errorf("%#x: it holds %d bytes, and may hold %d", sysFlag, held, most)
		}
		runtime.KeepAlive(inflaters)
		runtime.KeepAlive(&packed)
	}
	runtime.KeepAlive(plain)
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// FuzzItems checks that whatever is accepted from a batch send can be stored and read by any consumer.
func FuzzItems(f *testing.F) {
	for _, properties := range []string{"", "TAGS=x;KEYS=a b;UNIQ_KEY=U;", "DELAY=x;", "TIMER_DELAY_SEC=9223372036854775807", "a=b=c;;=;perigee.x=1"} {
		item := append(be.AppendUint32(nil, uint32(23+len(properties))), make([]byte, 12)...)
		item = append(be.AppendUint16(append(be.AppendUint32(item, 1), 'b'), uint16(len(properties))), separated(properties)...)
		f.Add(append(item, item...))
	}
	f.Fuzz(func(t *testing.T, items []byte) {
		var (
			sent Sent
			in   Incoming
			err  error
		)
		for len(items) > 0 {
			if items, err = NextItem(items, &sent); err != nil {
				return
			}
			if in.Read(&sent, batch.DefaultMaxBody) != nil {
				continue
			}
			if in.Delayed() && in.Due(1) < 1 {
				t.Fatalf("it is due at %d", in.Due(1))
			}
			_, properties := recordOf(t, &in.Message)
			if err := new(Incoming).Read(&Sent{Properties: []byte(properties)}, 1); err != nil && !errors.Is(err, errcode.TooLarge) {
				t.Fatalf("%q cannot be sent again: %v", properties, err)
			}
		}
	})
}
