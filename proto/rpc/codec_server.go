package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/codec"
	"github.com/cloudwego/kitex/pkg/remote/trans"
	"github.com/cloudwego/kitex/pkg/rpcinfo"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// dispatch makes Kitex's handler for a server. A link does the reading and writing, so that nothing is
// allocated for a call before it is admitted.
type dispatch struct{}

func (dispatch) NewTransHandler(options *remote.ServerOption) (remote.ServerTransHandler, error) {
	return trans.NewDefaultSvrTransHandler(options, unbuffered{})
}

// unbuffered is Kitex's transport without its buffers and deadlines.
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

// serverCodec decodes the request that a link has read, and leaves it the reply to write.
type serverCodec struct{}

func (serverCodec) Name() string { return "perigee" }

func (serverCodec) Decode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := servedCall(ctx)
	err := decode(ctx, msg, call.frame)
	if err != nil {
		call.code = errcode.InvalidArgument
	}
	return err
}

// decode is Kitex's Thrift decoding with one copy less.
func decode(ctx context.Context, msg remote.Message, payload []byte) error {
	head, body, err := openMessage(payload)
	if err != nil {
		return err
	}
	if err := codec.UpdateMsgType(uint32(head.kind), msg); err != nil {
		return err
	}
	if err := codec.SetOrCheckSeqID(head.seq, msg); err != nil {
		return err
	}
	if err := codec.SetOrCheckMethodName(ctx, head.method, msg); err != nil {
		return err
	}
	if err := codec.NewDataIfNeeded(head.method, msg); err != nil {
		return err
	}
	data, ok := msg.Data().(frame.Struct)
	if !ok {
		return protocolError(fmt.Errorf("%w: message type %d", frame.ErrMalformed, head.kind))
	}
	if _, err := data.FastRead(body); err != nil {
		return protocolError(err)
	}
	return nil
}

func (serverCodec) Encode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := servedCall(ctx)
	if failure, ok := msg.Data().(*remote.TransError); ok {
		if call.code == 0 {
			call.code = errcode.Internal
		}
		call.reply = exceptionFrame(call.seq, 0, failure.TypeID(), failure.Error())
		return nil
	}
	reply := messageOf(msg.RPCInfo().Invocation(), thrift.TMessageType(msg.MessageType()), msg.Data().(frame.Struct))
	size, failure := reply.size()
	if failure == nil && !call.holdReply(size) {
		failure = errcode.New(errcode.Busy, "the server has no room for a reply of %d bytes", size)
	}
	if failure != nil {
		// The handler has run, so the caller must not be told that nothing happened.
		result, ok := msg.RPCInfo().Invocation().MethodInfo().NewResult().(interface {
			frame.Struct
			SetFailure(*wire.Failure)
		})
		if !ok {
			return errors.New(failure.Message)
		}
		result.SetFailure(errcode.ToWire(errcode.New(errcode.OutcomeUnknown, "the call was served and its reply dropped: %s", failure.Message)))
		call.code, reply.data = errcode.OutcomeUnknown, result
		size, _ = reply.size()
	}
	var err error
	call.reply, err = replyFrame(reply, size, call.link.receipt)
	return err
}

func replyFrame(m message, size int, flags uint16) (*gathered, error) {
	g, err := m.encode(plainHeader, size)
	if err != nil {
		return nil, err
	}
	putHeader(g.scratch[:plainHeader], size, flags, m.seq)
	if roomy := g.scratch; len(g.fields) > 0 && len(roomy) < cap(roomy)/2 {
		// It had room for the large fields too, which a slow reader should not hold twice.
		g.scratch = append(GetBuffer(len(roomy)), roomy...)
		PutBuffer(roomy)
	}
	return g, nil
}

func exceptionFrame(seq int32, flags uint16, kind int32, text string) *gathered {
	m := message{unknownMethod, thrift.EXCEPTION, seq, thrift.NewApplicationException(kind, text)}
	size, _ := m.size()
	g, _ := replyFrame(m, size, flags) // nothing in it is mapped
	return g
}

// refusalFrame answers a call that was not read, and so fits any method.
func refusalFrame(seq int32, flags uint16, refusal *errcode.Error) *gathered {
	return exceptionFrame(seq, flags, refusalBase+int32(refusal.Code), refusal.Message)
}
