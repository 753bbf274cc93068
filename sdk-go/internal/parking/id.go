package parking

import (
	"context"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// idPrefix keeps a message id from being taken for a parked message's, which counts differently.
const idPrefix = "p"

// ID names a parked message in any cluster.
type ID struct{ parts msgid.ID }

// NewID returns the id that a broker group gave out.
func NewID(clusterID int32, g *cluster.Group, id *wire.ParkedID) ID {
	if id == nil {
		return ID{}
	}
	return ID{msgid.ID{Cluster: uint32(clusterID), Group: g.Hash, Epoch: uint32(id.Epoch), Ordinal: uint64(id.Number)}}
}

// ParseID reads what String wrote.
func ParseID(text string) (ID, error) {
	digits, ok := strings.CutPrefix(text, idPrefix)
	parts, err := msgid.Parse(digits)
	if !ok || err != nil {
		return ID{}, errcode.New(errcode.InvalidArgument,
			"%.60q is not the id of a timer, transaction or dead letter, which is %q and 40 hexadecimal digits", text, idPrefix)
	}
	return ID{parts}, nil
}

// String returns "p" and 40 hexadecimal digits.
func (id ID) String() string { return idPrefix + id.parts.String() }

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

// Place is where a parked message is, in the terms of a request.
type Place struct {
	Group     *cluster.Group
	ClusterID int32
	ID        *wire.ParkedID
}

// Locate finds the broker group of an id.
func Locate(ctx context.Context, c *cluster.Cluster, id ID) (Place, error) {
	if id == (ID{}) {
		return Place{}, errcode.New(errcode.InvalidArgument, "the id is empty")
	}
	info, err := c.Info(ctx)
	if err != nil {
		return Place{}, err
	}
	g := groupOf(c, info, id)
	if g == nil {
		survey, err := c.Survey(ctx, false)
		if err != nil {
			return Place{}, err
		}
		info = survey.Cluster
		g = groupOf(c, info, id)
	}
	switch {
	case id.parts.Cluster != uint32(info.ID):
		return Place{}, errcode.New(errcode.MessageNotFound, "%v is an id of another cluster", id)
	case g == nil:
		return Place{}, errcode.New(errcode.NoBroker, "the broker group of %v is not registered; see `perigee cluster status`", id)
	}
	return id.in(g), nil
}

func (id ID) in(g *cluster.Group) Place {
	return Place{g, int32(id.parts.Cluster), &wire.ParkedID{Epoch: int64(id.parts.Epoch), Number: int64(id.parts.Ordinal)}}
}

func groupOf(c *cluster.Cluster, info *wire.Cluster, id ID) *cluster.Group {
	for _, g := range info.Groups {
		if msgid.GroupHash(g.Name) == id.parts.Group {
			return c.Group(g.Name)
		}
	}
	return nil
}
