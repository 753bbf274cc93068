package rpc

import (
	"context"
	"errors"
	"net"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/trans"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// dispatch is Kitex's gonet handler without its buffers. A link does the reading and writing, so that
// nothing is allocated for a call before it is admitted.
type dispatch struct{ trans.Extension }

func (d dispatch) NewTransHandler(options *remote.ServerOption) (remote.ServerTransHandler, error) {
	return trans.NewDefaultSvrTransHandler(options, d)
}

func (dispatch) NewReadByteBuffer(context.Context, net.Conn, remote.Message) remote.ByteBuffer {
	return (*noBuffer)(nil)
}

func (dispatch) NewWriteByteBuffer(context.Context, net.Conn, remote.Message) remote.ByteBuffer {
	return (*noBuffer)(nil)
}

func (dispatch) ReleaseBuffer(remote.ByteBuffer, error) error { return nil }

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

func (serverCodec) Encode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := servedCall(ctx)
	if failure, ok := msg.Data().(*remote.TransError); ok {
		if call.code == 0 {
			call.code = errcode.Internal
		}
		call.reply = exceptionFrame(call.seq, 0, failure.TypeID(), failure.Error())
		return nil
	}
	reply := messageOf(msg, msg.Data().(frame.Struct))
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
	call.reply = replyFrame(reply, size, call.link.receipt)
	return nil
}

func replyFrame(m message, size int, flags uint16) *gathered {
	g := m.encode(plainHeader, size)
	putReplyHeader(g.scratch, size, flags, m.seq)
	if roomy := g.scratch; len(g.fields) > 0 && len(roomy) < cap(roomy)/2 {
		// It had room for the large fields too, which a slow reader should not hold twice.
		g.scratch = append(GetBuffer(len(roomy)), roomy...)
		PutBuffer(roomy)
	}
	return g
}

func exceptionFrame(seq int32, flags uint16, kind int32, text string) *gathered {
	m := message{unknownMethod, thrift.EXCEPTION, seq, thrift.NewApplicationException(kind, text)}
	size, _ := m.size()
	return replyFrame(m, size, flags)
}

// refusalFrame answers a call that was not read, and so fits any method.
func refusalFrame(seq int32, flags uint16, refusal *errcode.Error) *gathered {
	return exceptionFrame(seq, flags, refusalBase+int32(refusal.Code), refusal.Message)
}
