package monitoring

import (
	"testing"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

func TestReceiversThatAreNoMembersAttendAGroup(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1, nil)
	r.CreateTopic(t, "jobs", 1)
	r.send(t, "jobs", 2, 1)
	got, err := r.client.Receive(r.ctx, perigee.ReceiveRequest{Group: "g", Subscription: perigee.Subscription{Topic: "jobs"}, Wait: time.Minute, Invisible: time.Hour})
	fixture.Must(t, err)
	r.leader().await(t, "perigee_group_lag_seconds group=g topic=jobs", 1, 600)
	if _, series := r.leader().scrape(t).sum("perigee_group_unattended_messages"); series != 0 {
		t.Error("a group with a message in flight counts as unattended")
	}
	_, err = r.client.Acknowledge(r.ctx, got[0].Token)
	fixture.Must(t, err)
	r.leader().is(t, "perigee_group_unattended_messages group=g", 1)
}
