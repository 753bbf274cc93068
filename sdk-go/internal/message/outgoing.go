package message

import (
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/replyto"
)

// ErrNil refuses a nil pointer in place of a message.
var ErrNil error = errcode.New(errcode.InvalidArgument, "the message is nil")

// Prepare checks m and fills in out, which then aliases it. It returns an upper bound on what the message
// adds to a batch.
func Prepare(out *batch.Message, m *Message, maxBody int) (size int, err error) {
	for _, h := range m.Headers {
		if IsSystem(h.Name) && h.Name != replyto.Header {
			return 0, errcode.New(errcode.InvalidArgument, "the header name %.60q starts with %q, which is reserved; choose another", h.Name, SystemPrefix)
		}
	}
	out.Key, out.LookupKeys, out.Tag, out.Headers, out.Body, out.Time = m.Key, m.LookupKeys, m.Tag, m.Headers, m.Body, 0
	if !m.Time.IsZero() {
		out.Time = m.Time.UnixMilli()
	}
	return out.Check(maxBody)
}
