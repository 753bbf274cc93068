// Package rpc is how Perigee uses Kitex: bounded frames, few copies, typed errors, and calls that stop
// when their context does.
//
// A server is Listen and Serve. A client is a Pool, a generated stub made with its Options, and Call.
// In a decoded message, binary fields alias the received frame, which belongs to the garbage collector
// unless a handler calls Recycle.
package rpc

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/bytedance/gopkg/lang/dirtmake"
	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/codec"
	kitexthrift "github.com/cloudwego/kitex/pkg/remote/codec/thrift"
	"github.com/cloudwego/kitex/pkg/rpcinfo"
	"github.com/cloudwego/kitex/transport"
	"github.com/cloudwego/netpoll"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
)

// MaxFrame is the size of the largest request or reply, in bytes.
const MaxFrame = 16 << 20

// headerRoom is what a frame may need beside its message.
const headerRoom = 1 << 10

// frameCodec takes only TTHeader frames within MaxFrame, and decides so from their first eight bytes.
type frameCodec struct{ remote.Codec }

func newFrameCodec() remote.Codec { return frameCodec{codec.NewDefaultCodecWithSizeLimit(MaxFrame)} }

func (c frameCodec) Decode(ctx context.Context, msg remote.Message, in remote.ByteBuffer) error {
	head, err := in.Peek(8)
	if err != nil {
		return err
	}
	if !codec.IsTTHeader(head) {
		return protocolError(errcode.New(errcode.InvalidArgument, "the peer does not speak Perigee's protocol (Thrift in TTHeader frames)"))
	}
	if size := binary.BigEndian.Uint32(head); size > MaxFrame {
		_ = rpcinfo.AsMutableRPCConfig(msg.RPCInfo().Config()).SetTransportProtocol(transport.TTHeader) // for the refusal
		return protocolError(errFrameSize(int(size)))
	}
	return c.Codec.Decode(ctx, msg, in)
}

func errFrameSize(size int) error {
	return errcode.New(errcode.TooLarge, "a frame of %d bytes is over the limit of %d", size, MaxFrame)
}

// protocolError makes Kitex send err to the peer before it closes the connection.
func protocolError(err error) error { return remote.NewTransError(remote.ProtocolError, err) }

// payloadCodec is Kitex's Thrift codec with one copy less in each direction, and with lengths checked
// before anything is allocated for them.
type payloadCodec struct{ remote.PayloadCodec }

func newPayloadCodec() remote.PayloadCodec { return payloadCodec{kitexthrift.NewThriftCodec()} }

func (c payloadCodec) Marshal(ctx context.Context, msg remote.Message, out remote.ByteBuffer) error {
	call := msg.RPCInfo().Invocation()
	data, ok := msg.Data().(frame.Struct)
	if !ok || msg.MessageType() == remote.Exception {
		// A bad frame may be refused before its method is known, and Kitex sends no reply without one.
		if setter, ok := call.(rpcinfo.InvocationSetter); ok && call.MethodName() == "" {
			setter.SetMethodName("unknown")
		}
		return c.PayloadCodec.Marshal(ctx, msg, out)
	}
	size := thrift.Binary.MessageBeginLength(call.MethodName()) + data.BLength()
	if size > MaxFrame-headerRoom {
		return errFrameSize(size)
	}
	w := gatherWriter{scratch: GetBuffer(size)[:size]}
	defer PutBuffer(w.scratch)
	n := thrift.Binary.WriteMessageBegin(w.scratch, call.MethodName(), thrift.TMessageType(msg.MessageType()), call.SeqID())
	return w.flush(out, n+data.FastWriteNocopy(w.scratch[n:], &w))
}

// gatherWriter passes large fields to the connection by reference, and copies what lies between them.
type gatherWriter struct {
	scratch []byte // the encoding, less the large fields
	fields  []largeField
}

type largeField struct {
	at   int // in scratch
	data []byte
}

// WriteDirect implements thrift.NocopyWriter. It only takes a note, because generated code goes back to
// fill in a list's length.
func (w *gatherWriter) WriteDirect(field []byte, scratchLeft int) error {
	// Without spare capacity, the connection cannot append to the caller's buffer.
	w.fields = append(w.fields, largeField{len(w.scratch) - scratchLeft, field[:len(field):len(field)]})
	return nil
}

func (w *gatherWriter) flush(out remote.ByteBuffer, end int) error {
	copied := 0
	for _, field := range append(w.fields, largeField{at: end}) {
		between, err := out.Malloc(field.at - copied)
		if err != nil {
			return err
		}
		copied += copy(between, w.scratch[copied:field.at])
		if field.data != nil {
			if _, err := out.WriteBinary(field.data); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c payloadCodec) Unmarshal(ctx context.Context, msg remote.Message, in remote.ByteBuffer) error {
	size := msg.PayloadLen()
	if size <= 0 || size > MaxFrame {
		return protocolError(fmt.Errorf("%w: a payload of %d bytes", frame.ErrMalformed, size))
	}
	payload, err := readPayload(ctx, in, size)
	if err != nil {
		return err
	}
	method, kind, seq, n, err := thrift.Binary.ReadMessageBegin(payload)
	if err == nil {
		err = frame.Check(payload[n:], frame.MaxElements)
	}
	if err != nil {
		return protocolError(err)
	}
	if err := codec.UpdateMsgType(uint32(kind), msg); err != nil {
		return err
	}
	if msg.MessageType() == remote.Exception {
		var exception thrift.ApplicationException
		if _, err := exception.FastRead(payload[n:]); err != nil {
			return protocolError(err)
		}
		return remote.NewTransErrorWithMsg(exception.TypeID(), exception.Msg())
	}
	if err := codec.SetOrCheckSeqID(seq, msg); err != nil {
		return err
	}
	if err := codec.SetOrCheckMethodName(ctx, method, msg); err != nil {
		return err
	}
	if err := codec.NewDataIfNeeded(method, msg); err != nil {
		return err
	}
	data, ok := msg.Data().(frame.Struct)
	if !ok {
		return protocolError(fmt.Errorf("%w: message type %d", frame.ErrMalformed, kind))
	}
	if _, err := data.FastRead(payload[n:]); err != nil {
		return protocolError(err)
	}
	return nil
}

// readPayload returns the next size bytes in a buffer that outlives the connection's own.
func readPayload(ctx context.Context, in remote.ByteBuffer, size int) ([]byte, error) {
	conn, ok := in.(interface{ NetpollReader() netpoll.Reader })
	if !ok {
		payload := dirtmake.Bytes(size, size)
		_, err := in.ReadBinary(payload)
		return payload, err
	}
	reader := conn.NetpollReader()
	// Slice waits until the bytes have come, so a mere claim allocates nothing.
	blocks, err := reader.Slice(size)
	if err != nil {
		return nil, err
	}
	// Next joins netpoll's blocks with a copy of its own when a read spans two. Short reads seldom do.
	const step = 4 << 10
	payload := GetBuffer(size)
	for len(payload) < size {
		piece, err := blocks.Next(min(step, size-len(payload)))
		if err != nil {
			return nil, err
		}
		payload = append(payload, piece...)
	}
	if call := servedCall(ctx); call != nil {
		call.frame = payload
	}
	return payload, blocks.Release()
}
