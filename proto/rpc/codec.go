// Package rpc is how Perigee uses Kitex: bounded frames, bounded memory, TLS, few copies, typed errors,
// and calls that stop when their context does.
//
// A server is Listen and Serve. A client is a Pool, a generated stub made with its Options, and Call.
// In a decoded message, binary fields alias the received frame, which belongs to the garbage collector
// unless a handler calls Recycle.
//
// Plaintext TCP connections run on netpoll at both ends. TLS, Windows and other kinds of listener use Go's.
//
// A binary field that is sent may be a slice of a read-only file mapping. It is read only on the goroutine of its
// call, and never once Call has returned or the functions of AfterReply have begun, however the call ended. If
// reading it faults, the call fails and its connection is closed; the peer never gets a whole frame.
package rpc

import (
	"context"
	"fmt"
	"net"
	"runtime/debug"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/codec"
	"github.com/cloudwego/kitex/pkg/rpcinfo"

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

// encode leaves room bytes free before the message. The scratch of the result is from GetBuffer. It copies the
// small fields, and fails only if one of those faults.
func (m message) encode(room, size int) (_ *gathered, err error) {
	defer surviveFault(debug.SetPanicOnFault(true), &err)
	g := &gathered{scratch: GetBuffer(room + size)[:room+size]}
	n := room + thrift.Binary.WriteMessageBegin(g.scratch[room:], m.method, m.kind, m.seq)
	n += m.data.FastWriteNocopy(g.scratch[n:], g)
	g.scratch = g.scratch[:n]
	return g, nil
}

// unbuffered is Kitex's transport without its buffers and deadlines. The codecs have the connection.
type unbuffered struct{}

func (unbuffered) NewReadByteBuffer(context.Context, net.Conn, remote.Message) remote.ByteBuffer {
	return (*noBuffer)(nil)
}

func (unbuffered) NewWriteByteBuffer(context.Context, net.Conn, remote.Message) remote.ByteBuffer {
	return (*noBuffer)(nil)
}

func (unbuffered) SetReadTimeout(context.Context, net.Conn, rpcinfo.RPCConfig, remote.RPCRole) {}
func (unbuffered) ReleaseBuffer(remote.ByteBuffer, error) error                                { return nil }
func (unbuffered) IsTimeoutErr(error) bool                                                     { return false }
func (unbuffered) IsRemoteClosedErr(error) bool                                                { return false }

type noBuffer struct{ remote.ByteBuffer }

func (*noBuffer) Flush() error { return nil }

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
