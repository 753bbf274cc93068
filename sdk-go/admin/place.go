package admin

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

const placeFormat = "%d-%d-%d"

// Place is a point in the order of a topic's messages, which is by time stored, then queue, then offset. It stays
// valid after its message has been deleted.
type Place struct {
	StoredAt time.Time
	Queue    int
	Offset   int64
}

// PlaceOf returns that of a message.
func PlaceOf(r perigee.Receipt) Place { return Place{r.StoredAt, r.Queue, r.Offset} }

// ParsePlace reads what String wrote.
func ParsePlace(text string) (Place, error) {
	var (
		ms, offset int64
		queue      int32
	)
	_, err := fmt.Sscanf(text, placeFormat, &ms, &queue, &offset)
	p := Place{time.UnixMilli(ms), int(queue), offset}
	if err != nil || p.String() != text || min(ms, offset, int64(queue)) < 0 {
		return Place{}, errcode.New(errcode.InvalidArgument, "%.60q is neither a message's id nor the place at which the page before ended", text)
	}
	return p, nil
}

func (p Place) String() string {
	return fmt.Sprintf(placeFormat, p.StoredAt.UnixMilli(), p.Queue, p.Offset)
}

// compare returns a negative number if p comes before q, zero if they are the same, and else a positive one.
func (p Place) compare(q Place) int {
	return cmp.Or(p.StoredAt.Compare(q.StoredAt), cmp.Compare(p.Queue, q.Queue), cmp.Compare(p.Offset, q.Offset))
}

func (p *Place) wire() *wire.SearchPlace {
	if p == nil {
		return nil
	}
	return &wire.SearchPlace{Time: p.StoredAt.UnixMilli(), Queue: int32(p.Queue), Offset: p.Offset}
}

func placeFrom(p *wire.SearchPlace) *Place {
	if p == nil {
		return nil
	}
	return &Place{time.UnixMilli(p.Time), int(p.Queue), p.Offset}
}

// FindPlace reads a place, or the id of a message that the topic retains.
func (c *Client) FindPlace(ctx context.Context, topic, text string) (Place, error) {
	text = strings.TrimSpace(text)
	id, err := perigee.ParseMessageID(text)
	if err != nil {
		return ParsePlace(text)
	}
	found, err := c.FindByID(ctx, topic, id)
	if err != nil {
		return Place{}, err
	}
	if len(found.Messages) == 0 {
		return Place{}, errcode.New(errcode.MessageNotFound,
			"topic %q retains no message with the id %s on this cluster, so a search cannot go on from it; go on from its time instead", topic, id)
	}
	return PlaceOf(found.Messages[0].Receipt), nil
}
