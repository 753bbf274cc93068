// Package rpc is how Perigee uses Kitex: bounded frames, bounded memory, TLS, few copies, typed errors,
// and calls that stop when their context does.
//
// A server is Listen and Serve. A client is a Pool, a generated stub made with its Options, and Call.
// In a decoded message, binary fields alias the received frame, which belongs to the garbage collector
// unless a handler calls Recycle.
package rpc

import (
	"context"
	"fmt"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/codec"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
)

// protocolError makes Kitex answer with err as an exception. The connection is then closed.
func protocolError(err error) error { return remote.NewTransError(remote.ProtocolError, err) }

// message is a Thrift message to be encoded.
type message struct {
	method string
	kind   thrift.TMessageType
	seq    int32
	data   frame.Struct
}

func messageOf(msg remote.Message, data frame.Struct) message {
	call := msg.RPCInfo().Invocation()
	return message{call.MethodName(), thrift.TMessageType(msg.MessageType()), call.SeqID(), data}
}

func (m message) size() (int, *errcode.Error) {
	size := thrift.Binary.MessageBeginLength(m.method) + m.data.BLength()
	if size > MaxFrame-maxHeader {
		return 0, errFrameSize(int64(size))
	}
	return size, nil
}

// encode leaves room bytes free before the message. The scratch of the result is from GetBuffer.
func (m message) encode(room, size int) *gathered {
	g := &gathered{scratch: GetBuffer(room + size)[:room+size]}
	n := room + thrift.Binary.WriteMessageBegin(g.scratch[room:], m.method, m.kind, m.seq)
	n += m.data.FastWriteNocopy(g.scratch[n:], g)
	g.scratch = g.scratch[:n]
	return g
}

// gathered is an encoding that has its large fields by reference.
type gathered struct {
	scratch []byte // the encoding, less the large fields
	fields  []largeField
}

type largeField struct {
	at   int // in scratch
	data []byte
}

// WriteDirect implements thrift.NocopyWriter. It only takes a note, because generated code goes back to
// fill in a list's length.
func (g *gathered) WriteDirect(field []byte, scratchLeft int) error {
	// Without spare capacity, the connection cannot append to the caller's buffer.
	g.fields = append(g.fields, largeField{len(g.scratch) - scratchLeft, field[:len(field):len(field)]})
	return nil
}

// pieces yields the encoding in order: a stretch of scratch, and the large field after it, which is nil at the end.
func (g *gathered) pieces(yield func(between, field []byte) bool) {
	done := 0
	for _, field := range g.fields {
		if !yield(g.scratch[done:field.at], field.data) {
			return
		}
		done = field.at
	}
	yield(g.scratch[done:], nil)
}

// decode is Kitex's Thrift decoding with one copy less, and with lengths checked before anything is
// allocated for them.
func decode(ctx context.Context, msg remote.Message, payload []byte) error {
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
	if len(method) > maxMethod { // an error would quote it
		return protocolError(fmt.Errorf("%w: a method's name of %d bytes", frame.ErrMalformed, len(method)))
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
