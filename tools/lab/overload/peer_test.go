//go:build linux

package overload

import (
	"context"
	"encoding/binary"
	"io"
	"net"

	"github.com/cloudwego/gopkg/protocol/thrift"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// The crowd speaks docs/format/rpc.md by hand: a pool would share connections, and would always read its replies.
const (
	plainHeader = "\x10\x00\x00\x00" + "\x00\x00\x00\x01" + "\x00\x01" + "\x00\x00\x00\x00"
	refusalBase = 1000
)

func request(method string, args frame.Struct) []byte {
	begin := thrift.Binary.AppendMessageBegin(append(make([]byte, 4), plainHeader...), method, thrift.CALL, 1)
	b := append(begin, make([]byte, args.BLength())...)
	args.FastWriteNocopy(b[len(begin):], nil)
	binary.BigEndian.PutUint32(b, uint32(len(b)-4))
	return b
}

// dial returns a connection that is closed when ctx ends.
func dial(ctx context.Context, address string) (*net.TCPConn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	return conn.(*net.TCPConn), nil
}

type result interface {
	frame.Struct
	GetFailure() *wire.Failure
}

// exchange makes one call. An error of the broker's is an *errcode.Error, and one of the connection's is not.
func exchange(conn net.Conn, request []byte, into result) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	var length [4]byte
	if _, err := io.ReadFull(conn, length[:]); err != nil {
		return err
	}
	reply := make([]byte, binary.BigEndian.Uint32(length[:]))
	if _, err := io.ReadFull(conn, reply); err != nil {
		return err
	}
	reply = reply[len(plainHeader):]
	_, kind, _, n, err := thrift.Binary.ReadMessageBegin(reply)
	if err != nil {
		return err
	}
	if kind == thrift.EXCEPTION {
		var exception thrift.ApplicationException
		if err := frame.Unmarshal(reply[n:], &exception); err != nil {
			return err
		}
		return errcode.New(errcode.Code(exception.TypeID()-refusalBase), "%s", exception.Msg())
	}
	if err := frame.Unmarshal(reply[n:], into); err != nil || into.GetFailure() == nil {
		return err
	}
	return errcode.From(into.GetFailure())
}
