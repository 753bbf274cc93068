package api

import (
	"context"
	"io"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type Receipt struct {
	ID     string    `json:"id"`
	Queue  int       `json:"queue"`
	Offset int64     `json:"offset"`
	Time   time.Time `json:"time" doc:"When the broker stored it."`
}

func receiptFrom(r perigee.Receipt) Receipt {
	return Receipt{ID: r.ID.String(), Queue: r.Queue, Offset: r.Offset, Time: r.StoredAt.UTC()}
}

type MessageRef struct {
	TopicRef
	ID string `path:"id" json:"-"`
}

func (in MessageRef) messageID() (perigee.MessageID, error) {
	return perigee.ParseMessageID(strings.TrimSpace(in.ID))
}

func (s *Service) findByID(ctx context.Context, in MessageRef) ([]perigee.Received, error) {
	id, err := in.messageID()
	if err != nil {
		return nil, err
	}
	client, err := s.admin(ctx)
	if err != nil {
		return nil, err
	}
	found, err := client.FindByID(ctx, in.Topic, id)
	return found.Messages, err
}

func (s *Service) message(ctx context.Context, in MessageRef) (perigee.Received, error) {
	found, err := s.findByID(ctx, in)
	if err != nil {
		return perigee.Received{}, err
	}
	if len(found) == 0 {
		return perigee.Received{}, errcode.New(errcode.MessageNotFound, "topic %q retains no message with the id %s%s", in.Topic, in.ID, s.storedElsewhere(ctx, in))
	}
	return found[0], nil
}

// storedElsewhere ends the error for an id that the other end of a migration has given out. Otherwise it is empty.
func (s *Service) storedElsewhere(ctx context.Context, in MessageRef) string {
	id, err := in.messageID()
	if err != nil {
		return ""
	}
	client, err := s.admin(ctx)
	if err != nil {
		return ""
	}
	topic, err := client.Topic(ctx, in.Topic)
	if link := topic.LinkOf(id); err == nil && link != nil {
		return " here; the id is of the cluster at " + strings.Join(link.NameServers, ",") + ", the other end of its migration"
	}
	return ""
}

// Download is a result that is a file to save.
type Download struct {
	Name  string
	Write func(io.Writer) error
}

func (s *Service) MessageBody(ctx context.Context, in MessageRef) (Download, error) {
	m, err := s.message(ctx, in)
	return Download{Name: m.ID.String() + ".bin", Write: func(w io.Writer) error {
		_, err := w.Write(m.Body)
		return err
	}}, err
}

type RedeliverRequest struct {
	MessageRef
	Group string `json:"group"`
}

func (s *Service) Redeliver(ctx context.Context, in RedeliverRequest) (None, error) {
	id, err := in.messageID()
	if err != nil {
		return None{}, err
	}
	return s.do(ctx, func(c *admin.Client) error { return c.Redeliver(ctx, in.Group, in.Topic, id) })
}
