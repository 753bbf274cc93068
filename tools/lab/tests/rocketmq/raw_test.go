package rocketmq

import (
	"bufio"
	"crypto/hmac"
	"crypto/sha1"
	"crypto/tls"
	"encoding/base64"
	"encoding/binary"
	"io"
	"maps"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

// rawClient sends what the Go client cannot: the Java client's requests, and wrong ones.
type rawClient struct {
	t        testing.TB
	conn     net.Conn
	replies  *bufio.Reader
	encoding remoting.Encoding
	signer   primitive.Credentials
	redial   func() // set by roam
}

type rawFields = map[string]string

func dialRaw(t testing.TB, address string, secure *tls.Config) *rawClient {
	t.Helper()
	conn, err := net.Dial("tcp", address)
	fixture.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	fixture.Must(t, conn.SetDeadline(time.Now().Add(fixture.Patience)))
	c := &rawClient{t: t, conn: conn}
	if secure != nil {
		secure.ServerName = "127.0.0.1"
		c.conn = tls.Client(conn, secure)
	}
	c.replies = bufio.NewReaderSize(c.conn, 64<<10)
	return c
}

// fields signs as the Java client does, if there is a signer.
func (c *rawClient) fields(given rawFields, body []byte) (fields []remoting.Field) {
	all := rawFields{}
	if maps.Copy(all, given); c.signer.AccessKey != "" {
		all["AccessKey"], all["SecurityToken"] = c.signer.AccessKey, "token"
		mac := hmac.New(sha1.New, []byte(c.signer.SecretKey))
		for _, name := range slices.Sorted(maps.Keys(all)) {
			mac.Write([]byte(all[name]))
		}
		mac.Write(body)
		all["Signature"] = base64.StdEncoding.EncodeToString(mac.Sum(nil))
	}
	for name, value := range all {
		fields = append(fields, remoting.Text(name, value))
	}
	return fields
}

func (c *rawClient) read() *remoting.Frame {
	c.t.Helper()
	size, err := c.replies.Peek(4)
	fixture.Must(c.t, err)
	data := make([]byte, 4+binary.BigEndian.Uint32(size))
	_, err = io.ReadFull(c.replies, data)
	fixture.Must(c.t, err)
	f := new(remoting.Frame)
	fixture.Must(c.t, f.Parse(data))
	return f
}

// call fails the test unless the reply has the status.
func (c *rawClient) call(want remoting.Status, code remoting.RequestCode, fields rawFields, body []byte) *remoting.Frame {
	c.t.Helper()
	_, err := c.conn.Write(remoting.AppendRequest(nil, c.encoding, code, 0, c.fields(fields, body), body))
	fixture.Must(c.t, err)
	for {
		if f := c.read(); f.IsResponse() {
			if remoting.Status(f.Code) != want {
				c.t.Fatalf("%v %.200q has status %d (%s), and should have %d", code, fields, f.Code, f.Remark, want)
			}
			return f
		}
	}
}
