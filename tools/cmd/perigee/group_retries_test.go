package main_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func TestAGroupWithWaitingRetriesDoesNotLookFinished(t *testing.T) {
	t.Parallel()
	cluster := perigeetest.Start(t, perigeetest.Config{Groups: 2})
	cluster.CreateTopic(t, "orders", 2)
	c := cli{t, cluster.NameServer()}
	c.run("a\nb\nc\n", "send", "orders")
	handler, err := cluster.Connect(t).Handle(t.Context(), perigee.HandlerConfig{
		ConsumerConfig: perigee.ConsumerConfig{Group: "billing", Subscriptions: []perigee.Subscription{{Topic: "orders", From: perigee.Earliest()}}},
	}, func(context.Context, *perigee.Received) error {
		return perigee.RetryAfter(time.Hour, errors.New("declined"))
	})
	must(t, err)
	c.until(func(r result) bool { return strings.Contains(r.stdout, `"waiting_retries":3`) }, "group", "describe", "billing", "--json")
	must(t, handler.Close(t.Context()))
	if got := c.run("", "group", "describe", "billing"); !strings.Contains(got, "3 not yet due") {
		t.Errorf("the description is\n%s", got)
	}
}
