package outbox_test

import (
	"slices"
	"testing"
	"time"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/broker"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// awaitShipment waits until group a has a shipment in flight to a group.
func (s *site) awaitShipment(to string) {
	s.Helper()
	pool := rpc.NewPool(rpc.ClientConfig{})
	defer pool.Close()
	stub := broker.MustNewClient("broker", pool.Options()...)
	s.Until("a shipment waits for "+to, func() bool {
		status, err := rpc.Call(s.Context(), s.Nodes("a")[0].Addr(), stub.Status, &wire.Empty{})
		s.Must(err)
		return slices.ContainsFunc(status.ShippingTo, func(g *wire.GroupAddress) bool { return g.Group == to })
	})
}

// commitInVain commits a transaction of group a whose queue is now on a group that is down.
func (s *site) commitInVain(leave func(), to string) {
	s.Helper()
	p := s.transactor(nil)
	id, err := p.Begin(s.Context(), message("k", "open"))
	s.Must(err)
	leave()
	go func() { _ = p.Commit(s.Context(), id) }() // the shipment outlives the call
	s.awaitShipment(to)
}

func TestShipmentToAForgottenGroupIsRoutedAfresh(t *testing.T) {
	s := startWithTopic(t, 2, 1)
	s.commitInVain(func() {
		s.Move(topicName, 2, "b")
		s.StopGroup("b")
	}, "b")
	_, err := s.Operator.ForgetBrokerGroups(t.Context(), "b")
	s.Must(err)
	timers, _ := s.sendTimers("timer", 100, time.Now(), 0)
	s.awaitNothingParked("a")
	stored := s.stored()
	s.wantOnce(stored, "open", []string{"open"})
	s.wantOnce(stored, "timer", timers)
}

func TestShipmentToAGroupThatItsClusterForgotIsRoutedAfresh(t *testing.T) {
	old := startWithTopic(t, 1, 1)
	next := startSite(t, 2, 1)
	old.commitInVain(func() {
		old.migrateTo(next)
		next.Move(topicName, 2, "b")
		next.StopGroup("b")
	}, "b")
	_, err := next.Operator.ForgetBrokerGroups(t.Context(), "b")
	old.Must(err)
	old.awaitNothingParked("a")
	next.wantOnce(next.stored(), "open", []string{"open"})
}

func (s *site) migrateTo(next *site) {
	s.Helper()
	_, err := workflow.New(s.Operator).Start(s.Context(), workflow.Request{Kind: admin.ChangeMigrate, Topic: topicName, NameServers: []string{next.NameServer()}})
	s.Must(err)
}

func TestShipmentToALostClusterComesHome(t *testing.T) {
	old := startWithTopic(t, 1, 1)
	next := startSite(t, 2, 1)
	old.commitInVain(func() {
		old.migrateTo(next)
		next.Move(topicName, 2, "b")
		_, err := old.Producer.Send(t.Context(), message("k", "lost"))
		old.Must(err)
		next.StopGroup("b")
	}, "b")
	next.StopGroup("a")
	next.StopNameServer()
	_, err := old.Operator.ForgetMigration(t.Context(), topicName)
	old.Must(err)
	old.awaitNothingParked("a")
	_, err = old.Producer.Send(t.Context(), message("k", "later"))
	old.Must(err)
	stored := old.stored()
	old.wantOnce(stored, "open", []string{"open"})
	old.wantOnce(stored, "later", []string{"later"})
}

// The sender is down while the receiver is retired, and the operator does not wait for it.
func TestShipmentToARetiredGroupThatIsOffIsRoutedAfresh(t *testing.T) {
	s := startWithTopic(t, 3, 1)
	ctx := t.Context()
	s.Must(s.Operator.MoveHome(ctx, "c"))
	s.commitInVain(func() {
		s.Move(topicName, 2, "b")
		_, err := s.Operator.ForgetQueues(ctx, s.Topic(topicName), "a")
		s.Must(err)
		s.StopGroup("b")
	}, "b")
	if senders, _, err := s.Operator.Shipments(ctx, "b"); err != nil || !slices.Equal(senders, []string{"a"}) {
		t.Fatalf("a retirement would wait for %v (%v)", senders, err)
	}
	s.StopGroup("a")
	s.Nodes("b")[0].Start()
	s.Until("group b can be switched off", func() bool {
		r, err := workflow.New(s.Operator).Retire(ctx, workflow.RetireRequest{Group: "b", Discard: true})
		s.Must(err)
		return r.Done
	})
	s.StopGroup("b")
	s.Nodes("a")[0].Start()
	s.awaitNothingParked("a")
	s.wantOnce(s.stored(), "open", []string{"open"})
}
