package grpc

import (
	"crypto/hmac"
	"crypto/sha1"
	"encoding/hex"
	"io"
	"strings"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
)

// authenticate finds the user who signed the call. The access key is a user's name, and the secret key its secret.
// Only the date is signed. It is not held against the clock, since several clients write local time as if it were UTC.
func (c *Call) authenticate() (err error) {
	conn := c.stream.conn
	if users := c.server.config.Users; users != nil {
		name, signature := parseAuthorization(c.stream.authorization)
		if name == "" || len(signature) == 0 {
			return errcode.New(errcode.Unauthenticated, "the call is not signed; give the client an access key and a secret key")
		}
		last := conn.user.Load()
		c.User, err = users.LogIn(&auth.Login{
			Name: name, Secret: string(signature), From: conn.socket.RemoteAddr(), Again: last != nil && *last == name, Done: c.stream.ctx.Done(),
			SignedWith: func(secret []byte) bool {
				mac := hmac.New(sha1.New, secret)
				_, _ = io.WriteString(mac, c.stream.date)
				signed := hmac.Equal(signature, mac.Sum(nil))
				if signed {
					c.Secret = string(secret)
				}
				return signed
			},
		})
		if err != nil {
			conn.user.Store(nil)
			return err
		}
		conn.user.Store(&name)
	}
	conn.greeted.Store(true)
	return nil
}

// parseAuthorization reads "MQv2-HMAC-SHA1 Credential=NAME, SignedHeaders=..., Signature=HEX". The Go client
// puts more behind the name, after a slash.
func parseAuthorization(header string) (name string, signature []byte) {
	for part := range strings.SplitSeq(strings.TrimPrefix(header, "MQv2-HMAC-SHA1 "), ",") {
		switch field, value, _ := strings.Cut(strings.TrimSpace(part), "="); field {
		case "Credential":
			name, _, _ = strings.Cut(value, "/")
		case "Signature":
			signature, _ = hex.DecodeString(value)
		}
	}
	return name, signature
}
