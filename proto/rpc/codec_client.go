package rpc

import (
	"context"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/trans"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
)

// exchange makes Kitex's handler for a client.
type exchange struct{}

func (exchange) NewTransHandler(options *remote.ClientOption) (remote.ClientTransHandler, error) {
	return trans.NewDefaultCliTransHandler(options, unbuffered{})
}

// clientCodec writes requests and reads replies.
type clientCodec struct{}

func (clientCodec) Name() string { return "perigee" }

func (clientCodec) Encode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := outgoingCall(ctx)
	request := messageOf(msg, msg.Data().(frame.Struct))
	size, refusal := request.size()
	if len(call.user)+len(call.secret) > maxCredentials {
		refusal = errcode.New(errcode.InvalidArgument, "the user's name and secret together are over the limit of %d bytes", maxCredentials)
	}
	if refusal != nil {
		call.refusal = refusal
		return refusal
	}
	room := headerSize(call.user, call.secret)
	encoded, err := request.encode(room, size)
	if err != nil {
		return err
	}
	defer PutBuffer(encoded.scratch)
	encoded.expand(ctx)
	putHeader(encoded.scratch[:room], size, call.conn.receipt, request.seq)
	putCredentials(encoded.scratch[:room], call.user, call.secret)
	return call.conn.send(encoded)
}

func (clientCodec) Decode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := outgoingCall(ctx)
	call.sent = true
	reply, err := readReply(ctx, call.conn.carrier)
	if err != nil {
		return err
	}
	call.conn.receipt = reply.flags & receiptMask
	if call.refusal = reply.refusal(); call.refusal != nil {
		call.conn.reusable = reply.flags&flagClosing == 0
		return call.refusal
	}
	return decode(ctx, msg, reply.payload)
}

// received is a frame from a server.
type received struct {
	flags   uint16
	payload []byte
}

func readReply(ctx context.Context, from carrier) (received, error) {
	h, err := peekHeader(from)
	if err != nil {
		return received{}, err
	}
	loan, _ := ctx.Value(loanKey{}).(*Loan)
	payload, err := from.receive(h, loan)
	return received{h.flags, payload}, err
}

// refusal returns the error with which the server turned the call down unread, or nil.
func (r received) refusal() *errcode.Error {
	if len(r.payload) < 4 || thrift.TMessageType(r.payload[3]) != thrift.EXCEPTION {
		return nil
	}
	var exception thrift.ApplicationException
	_, _, _, n, err := thrift.Binary.ReadMessageBegin(r.payload)
	if err != nil || frame.Unmarshal(r.payload[n:], &exception) != nil || exception.TypeID() <= refusalBase {
		return nil
	}
	return &errcode.Error{Code: errcode.Code(exception.TypeID() - refusalBase), Message: exception.Msg()}
}
