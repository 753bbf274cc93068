package api

import (
	"context"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// UnsubscribeRequest is the query of a preview, and the body of the request that ends a subscription.
type UnsubscribeRequest struct {
	GroupRef
	Topic      string `query:"topic" json:"topic"`
	Reader     string `query:"reader" json:"reader,omitempty" empty:"refused" doc:"The one member of a broadcast group to forget."`
	Generation int64  `json:"generation,omitempty" doc:"From a preview. The request is then refused if the topic was made anew since."`
}

type Unsubscribed struct {
	Elsewhere
	Generation int64 `json:"generation" doc:"The topic's."`
	Unfinished int64 `json:"unfinished" doc:"The messages and due retries that are given up."`
}

func (s *Service) PreviewUnsubscribe(ctx context.Context, in UnsubscribeRequest) (Unsubscribed, error) {
	return s.unsubscribe(ctx, in, true)
}

func (s *Service) Unsubscribe(ctx context.Context, in UnsubscribeRequest) (Unsubscribed, error) {
	return s.unsubscribe(ctx, in, false)
}

func (s *Service) unsubscribe(ctx context.Context, in UnsubscribeRequest, dryRun bool) (Unsubscribed, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return Unsubscribed{}, err
	}
	forgotten, err := client.ForgetSubscription(ctx, admin.ForgetSpec{Group: in.Group, Topic: in.Topic, Reader: in.Reader, Generation: in.Generation, DryRun: dryRun})
	if err != nil {
		return Unsubscribed{}, err
	}
	return Unsubscribed{elsewhere(ctx, client, in.Topic), forgotten.Generation, forgotten.Unfinished}, nil
}
