package rpc

import (
	"context"
	"encoding/binary"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/gopkg/protocol/ttheader"
	"github.com/cloudwego/kitex/pkg/remote"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
)

// clientCodec writes requests and reads replies.
type clientCodec struct{}

func (clientCodec) Name() string { return "perigee" }

func (clientCodec) Encode(ctx context.Context, msg remote.Message, out remote.ByteBuffer) error {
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
	header := ttheader.EncodeParam{SeqID: request.seq, Flags: ttheader.HeaderFlags(call.conn.receipt)}
	if call.user != "" || call.secret != "" {
		header.StrInfo = map[string]string{userKey: call.user, secretKey: call.secret}
	}
	length, err := ttheader.Encode(ctx, header, out)
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint32(length, uint32(out.WrittenLen()-len(length)+size))
	encoded := request.encode(0, size)
	defer PutBuffer(encoded.scratch)
	for between, field := range encoded.pieces {
		room, err := out.Malloc(len(between))
		if err != nil {
			return err
		}
		copy(room, between)
		if _, err := out.WriteBinary(field); err != nil {
			return err
		}
	}
	return nil
}

func (clientCodec) Decode(ctx context.Context, msg remote.Message, _ remote.ByteBuffer) error {
	call := outgoingCall(ctx)
	call.sent = true
	reply, err := readReply(ctx, call.conn)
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

func readReply(ctx context.Context, c *conn) (received, error) {
	in := c.reader
	c.atReply = true
	h, err := peekHeader(in)
	if err != nil {
		return received{}, err
	}
	if _, err := in.Next(h.size); err != nil {
		return received{}, err
	}
	reply := received{h.flags, replyBuffer(ctx, h.payload)}
	_, err = in.ReadBinary(reply.payload)
	return reply, err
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
