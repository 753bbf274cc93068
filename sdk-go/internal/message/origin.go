package message

import (
	"strconv"
	"time"

	"github.com/perigeemq/perigee/proto/msgid"
)

const originOffsetHeader = SystemPrefix + "origin_offset"

// ReadOrigin takes in one system header of a retry or a dead letter. Together they make r the receipt of
// the message's first delivery.
func ReadOrigin(r *Receipt, name, value string) {
	switch name {
	case SystemPrefix + "origin_id":
		if id, err := msgid.Parse(value); err == nil {
			r.ID = id
		}
	case SystemPrefix + "origin_queue":
		if queue, err := strconv.Atoi(value); err == nil {
			r.Queue = queue
		}
	case originOffsetHeader:
		if offset, err := strconv.ParseInt(value, 10, 64); err == nil {
			r.Offset = offset
		}
	case SystemPrefix + "origin_time":
		if ms, err := strconv.ParseInt(value, 10, 64); err == nil {
			r.StoredAt = time.UnixMilli(ms)
		}
	}
}
