package monitoring

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/internal/server/metrics"
	"github.com/perigeemq/perigee/proto/feature"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

func reading(group, topic string, tags ...string) perigee.ConsumerConfig {
	return perigee.ConsumerConfig{Group: group, Subscriptions: []perigee.Subscription{{Topic: topic, Tags: tags}}}
}

func (r *rig) consumer(t testing.TB, config perigee.ConsumerConfig) *perigee.Consumer {
	t.Helper()
	consumer, err := r.client.NewConsumer(r.ctx, config)
	fixture.Must(t, err)
	return consumer
}

func (r *rig) consume(t testing.TB, consumer *perigee.Consumer, count int) {
	t.Helper()
	for count > 0 {
		messages, err := consumer.Poll(r.ctx, count)
		fixture.Must(t, err)
		count -= len(messages)
	}
	fixture.Must(t, consumer.Commit(r.ctx))
}

// The steps build on each other, and between them make every metric appear.
func TestMetricsFollowTheCluster(t *testing.T) {
	t.Parallel()
	// A long timeout keeps a busy machine from adding elections.
	r := newRig(t, 3, func(c *broker.Config) { c.ElectionTimeout = 5 * time.Second })
	r.CreateTopic(t, "orders", 4)
	seen := make(inventory)
	for _, step := range []struct {
		name string
		run  func(*testing.T, *rig)
	}{
		{"sends", sends}, {"lag", lag}, {"parked", parked}, {"overdue", overdue}, {"dropped", dropped}, {"registrations", registrations}, {"failover", failover},
		{"RocketMQ", rocketMQ},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(t, r) }) {
			return
		}
		seen.add(r.leader().scrape(t))
		seen.add(r.nameServer.scrape(t))
	}
	t.Run("dashboard", seen.checkDashboard)
	t.Run("rules", seen.checkRules)
	t.Run("docs", seen.checkDocs)
}

func sends(t *testing.T, r *rig) {
	leader := r.leader()
	leader.is(t, "perigee_topic_retained_messages topic=orders", 0)
	r.send(t, "orders", 100, 1000)
	leader.is(t, "perigee_topic_retained_messages topic=orders broker_group=a replica="+r.Leader("a").Name(), 100)
	leader.is(t, "perigee_queues", 4)
	leader.is(t, "perigee_topic_in_messages_total topic=orders", 100)
	leader.await(t, "perigee_topic_in_bytes_total topic=orders", 100_000, 110_000)
	leader.is(t, "perigee_topic_out_messages_total", 0)
	r.brokers[r.follower().Name()].is(t, "perigee_topic_in_messages_total", 0)
	leader.reaches(t, "perigee_rpc_duration_seconds method=Send", 1)
	leader.reaches(t, "perigee_rpc_connections", 1)
	for _, replica := range r.brokers {
		replica.await(t, "perigee_log_bytes", 100_000, 150_000)
		replica.is(t, "perigee_log_unflushed_bytes", 0)
		replica.is(t, "perigee_log_sync_flush", 0)
		replica.reaches(t, "perigee_log_flush_duration_seconds", 1)
		replica.is(t, "perigee_replica_unapplied_entries", 0)
		replica.is(t, "perigee_disk_full", 0)
		replica.is(t, "perigee_disk_short", 0)
		size, _ := replica.scrape(t).sum("perigee_disk_size_bytes")
		replica.await(t, "perigee_disk_free_bytes", 1, size-1)
	}
	if _, series := r.brokers[r.follower().Name()].scrape(t).sum("perigee_topic_retained_messages"); series != 0 {
		t.Error("a follower reports the topic too, so a sum counts it twice")
	}
}

func lag(t *testing.T, r *rig) {
	const billing = "perigee_group_lag_messages group=billing topic=orders"
	leader, consumer := r.leader(), r.consumer(t, reading("billing", "orders", "paid"))
	leader.is(t, billing, 100)
	r.consume(t, consumer, 30)
	leader.is(t, billing, 70)
	leader.is(t, "perigee_topic_out_messages_total topic=orders", 100) // the consumer fetches ahead
	leader.await(t, "perigee_topic_out_bytes_total topic=orders", 100_000, 110_000)
	leader.reaches(t, "perigee_read_cache_misses_total", 1)
	if _, series := leader.scrape(t).sum("perigee_group_unattended_messages"); series != 0 {
		t.Error("a group with a member counts as unattended")
	}
	fixture.Must(t, consumer.Close(r.ctx))
	leader.is(t, "perigee_group_unattended_messages group=billing", 70)
	leader.await(t, "perigee_group_lag_seconds group=billing topic=orders", 1, 600)

	consumer = r.consumer(t, reading("audit", "orders", "paid"))
	r.consume(t, consumer, 100)
	fixture.Must(t, consumer.Close(r.ctx))
	leader.is(t, "perigee_group_lag_messages group=audit", 0)
	leader.is(t, "perigee_group_lag_seconds group=audit", 0)
	leader.reaches(t, "perigee_read_cache_hits_total", 1)
	leader.is(t, "perigee_groups", 2)
}

func parked(t *testing.T, r *rig) {
	leader := r.leader()
	timer, err := r.producer.SendAt(r.ctx, &perigee.Message{Topic: "orders"}, time.Now().Add(time.Hour))
	fixture.Must(t, err)
	leader.is(t, "perigee_parked_messages kind=timer", 1)
	fixture.Must(t, r.producer.CancelTimer(r.ctx, timer))
	leader.is(t, "perigee_parked_messages kind=timer", 0)

	handler, err := r.client.Handle(r.ctx, perigee.HandlerConfig{ConsumerConfig: reading("billing", "orders", "paid"), MaxRetries: perigee.NoRetries},
		func(context.Context, *perigee.Received) error { return errors.New("refused") })
	fixture.Must(t, err)
	defer handler.Close(r.ctx)
	leader.is(t, "perigee_group_dead_letters group=billing topic=orders", 70)
	leader.is(t, "perigee_parked_messages kind=dead_letter", 70)

	if _, err := r.Admin(t).DescribeGroup(r.ctx, "nobody"); err == nil {
		t.Fatal("a group that does not exist was described")
	}
	leader.reaches(t, "perigee_rpc_errors_total method=DescribeGroup code=GroupNotFound", 1)
}

func overdue(t *testing.T, r *rig) {
	leader := r.leader()
	leader.await(t, "perigee_topic_stored_bytes topic=orders", 100_000, 110_000)
	_, err := r.Admin(t).CreateTopic(r.ctx, admin.TopicSpec{Name: "clicks", Queues: 1, Retention: admin.Retention{Age: time.Second}})
	fixture.Must(t, err)
	fixture.Must(t, r.consumer(t, reading("slow", "clicks")).Close(r.ctx))
	r.send(t, "clicks", 20, 1000)
	leader.is(t, "perigee_group_overdue_messages group=slow topic=clicks", 20)
	leader.await(t, "perigee_group_overdue_bytes group=slow topic=clicks", 20_000, 22_000)
}

func dropped(t *testing.T, r *rig) {
	operator := r.Admin(t)
	topic, err := operator.Topic(r.ctx, "clicks")
	fixture.Must(t, err)
	_, err = operator.SetRetention(r.ctx, topic, admin.RetentionChange{DropUnread: new(true)})
	fixture.Must(t, err)
	r.leader().is(t, "perigee_group_dropped_messages_total group=slow topic=clicks cause=retention", 20)
	r.leader().is(t, "perigee_topic_stored_bytes topic=clicks", 0)
}

func registrations(t *testing.T, r *rig) {
	r.leader().is(t, "perigee_replica_nameservers", 2)
	r.nameServer.is(t, "perigee_nameserver_brokers", 3)
	r.nameServer.is(t, "perigee_nameserver_has_leader broker_group=a", 1)
	r.nameServer.is(t, "perigee_nameserver_topics", 2)
	r.nameServer.await(t, "perigee_nameserver_broker_silence_seconds broker_group=a replica=n2", 1e-9, 60)
	r.nameServer.reaches(t, "perigee_rpc_duration_seconds method=Heartbeat", 3)
	version, _ := r.nameServer.scrape(t).sum("perigee_nameserver_catalog_version")
	r.CreateTopic(t, "refunds", 1)
	r.nameServer.reaches(t, "perigee_nameserver_catalog_version", version+1)
}

func failover(t *testing.T, r *rig) {
	old, witness := r.Leader("a"), r.brokers[r.follower().Name()]
	witness.is(t, "perigee_replica_role role=follower", 1)
	witness.reaches(t, "perigee_replica_feature_version", float64(feature.Highest))
	witness.is(t, "perigee_replica_highest_feature_version", float64(feature.Highest))
	r.nameServer.reaches(t, "perigee_nameserver_catalog_feature_version", float64(feature.Highest))
	before := witness.scrape(t)
	term, _ := before.sum("perigee_replica_term")
	changes, _ := before.sum("perigee_replica_leader_changes_total")

	old.Stop()
	leader := r.leader()
	leader.is(t, "perigee_replica_role role=leader", 1)
	witness.reaches(t, "perigee_replica_term", term+1)
	witness.is(t, "perigee_replica_leader_changes_total", changes+1)
	leader.is(t, "perigee_group_dead_letters group=billing", 70)
	r.nameServer.is(t, "perigee_nameserver_brokers", 2)
	r.send(t, "orders", 1, 1)
	leader.is(t, "perigee_topic_in_messages_total", 1) // and not those that it applied as a follower
	leader.reaches(t, "perigee_follower_lag_entries follower="+old.Name(), 1)
	leader.await(t, "perigee_follower_silence_seconds follower="+old.Name(), 0.5, 600)

	old.Start()
	leader.is(t, "perigee_follower_lag_entries", 0)
	leader.await(t, "perigee_follower_silence_seconds follower="+old.Name(), 0, 0.4)
}

func TestFullDiskUnflushedBytesAndLostGroup(t *testing.T) {
	t.Parallel()
	r := newRig(t, 1, func(c *broker.Config) { c.DiskReserve, c.FlushInterval = 1<<60, time.Hour })
	r.CreateTopic(t, "orders", 1)
	r.leader().is(t, "perigee_disk_full", 1)
	r.leader().is(t, "perigee_disk_short", 1)
	// A full broker still takes this entry, and has no reason to flush it.
	fixture.Must(t, r.consumer(t, reading("billing", "orders")).Close(r.ctx))
	r.leader().reaches(t, "perigee_log_unflushed_bytes", 1)

	r.nameServer.is(t, "perigee_nameserver_has_leader broker_group=a", 1)
	r.Leader("a").Stop()
	r.nameServer.is(t, "perigee_nameserver_has_leader broker_group=a", 0)
}

func TestManyTopicsAndGroupsMakeFewSeries(t *testing.T) {
	t.Parallel()
	const topics, groups = 40, 30
	r := newRig(t, 1, nil)
	operator := r.Admin(t)
	var config perigee.ConsumerConfig
	for i := range topics {
		name := fmt.Sprint("t", i)
		_, err := operator.CreateTopic(r.ctx, admin.TopicSpec{Name: name, Queues: 1})
		fixture.Must(t, err)
		r.send(t, name, i+1, 1)
		config.Subscriptions = append(config.Subscriptions, perigee.Subscription{Topic: name})
	}
	for i := range groups {
		config.Group = fmt.Sprint("g", i)
		fixture.Must(t, r.consumer(t, config).Close(r.ctx))
	}
	scraped := r.leader().scrape(t)
	if sum, series := scraped.sum("perigee_group_lag_messages"); series != metrics.MaxSeries+1 || sum != groups*topics*(topics+1)/2 {
		t.Errorf("the lag is %v in %d series", sum, series)
	}
	if _, series := scraped.sum(fmt.Sprint("perigee_group_lag_messages topic=t", topics-1)); series != groups {
		t.Errorf("only %d of the largest lags have a name", series)
	}
}

func TestEachReplicaReportsItsArchiveAndItsDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t, 3, func(c *broker.Config) { c.SegmentSize = 1 << 20 })
	operator := r.Admin(t)
	for name, age := range map[string]time.Duration{"ledger": admin.Forever, "clicks": time.Second} {
		_, err := operator.CreateTopic(r.ctx, admin.TopicSpec{Name: name, Queues: 1, Retention: admin.Retention{Age: age}})
		fixture.Must(t, err)
	}
	r.send(t, "ledger", 10, 1000)
	for range 6 {
		r.send(t, "clicks", 500, 1000)
	}
	for _, replica := range r.brokers {
		replica.await(t, "perigee_archive_bytes place=local", 10_000, 20_000)
		replica.is(t, "perigee_archive_objects", 1)
		replica.reaches(t, "perigee_disk_lasts_seconds", 1)
	}
	status, err := operator.ClusterStatus(r.ctx)
	fixture.Must(t, err)
	for _, replica := range status.Groups[0].Replicas {
		if replica.ArchiveBytes < 10_000 || replica.DiskLasts < 0 {
			t.Errorf("%s has %d bytes in its archive, and its disk lasts %v", replica.Node, replica.ArchiveBytes, replica.DiskLasts)
		}
	}
}
