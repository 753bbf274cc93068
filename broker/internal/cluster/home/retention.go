package home

import (
	"context"

	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

// CreateTopicWithRetention implements the RPC.
func (h *Home) CreateTopicWithRetention(ctx context.Context, req *wire.CreateTopicRequest) (*wire.TopicChange, error) {
	return h.CreateTopic(ctx, req)
}

// SetRetention implements the RPC. A request that is refused, or changes nothing, raises no feature version.
func (h *Home) SetRetention(ctx context.Context, req *wire.SetRetentionRequest) (*wire.TopicChange, error) {
	changed := false
	topic, err := h.Update(ctx, req.Name, req.ID, func(topic wire.Topic) (*wire.Topic, error) {
		// The parts that the request does not name would come from a topic that is out of date.
		if newest := h.NewestPublished(); h.version() < newest {
			return nil, errBehind()
		}
		next, err := retained(topic, req, h.Now().UnixMilli())
		if changed = next != nil; !changed {
			return nil, err
		}
		return next, h.RaiseCatalog(ctx, feature.TopicRetention)
	})
	if err != nil {
		return nil, err
	}
	if changed {
		r := catalog.RetentionOf(topic)
		h.Logger.Info("an operator changed a topic's retention", "topic", req.Name,
			"age_ms", r.AgeMs, "forever", r.Forever, "max_bytes", r.MaxBytes, "drop_unread", r.DropUnread)
	}
	return h.spreadTo(ctx, topic, groupsOf(topic.Layout.Slots, topic.Layout.Retired)), nil
}

// retained returns the topic with the requested retention, or nil if it has that already.
func retained(topic wire.Topic, req *wire.SetRetentionRequest, now int64) (*wire.Topic, error) {
	old := catalog.RetentionOf(&topic)
	from := old
	if req.Expected != nil {
		from = *req.Expected
	}
	next := from
	if req.AgeMs != nil || req.Forever != nil {
		next.AgeMs, next.Forever = req.GetAgeMs(), req.GetForever()
	}
	if req.MaxBytes != nil {
		next.MaxBytes = *req.MaxBytes
	}
	if req.DropUnread != nil {
		next.DropUnread = *req.DropUnread
	}
	if err := catalog.CheckRetention(next); err != nil || next == old {
		return nil, err
	}
	if from != old {
		return nil, errcode.New(errcode.ChangeConflict, "the retention of topic %s was changed meanwhile; look at it again", topic.Name)
	}
	topic.Retention, topic.RetentionChanged = catalog.RetentionField(next), new(max(now, topic.GetRetentionChanged()+1))
	return &topic, nil
}
