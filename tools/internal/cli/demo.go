package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/broker"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/internal/localcluster"
)

const (
	demoTopic  = "orders"
	demoOrders = 20_000
	demoKey    = "order-1042"
)

// demoSteps are the messages of each order, in the order sent.
var demoSteps = []string{"created", "paid", "packed", "shipped", "delivered"}

func (a *app) demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Send, consume and find messages on a throwaway cluster",
		Long: `Starts three replicas in this process, in a temporary directory and on free ports. It sends orders, stops
the leader half-way, checks that all come back once and in order, finds one by its key, and cleans up.`,
		Args: arguments(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), 2*time.Minute)
			defer cancel()
			return a.demo(ctx)
		},
	}
}

func (a *app) demo(ctx context.Context) (err error) {
	dir, err := os.MkdirTemp("", "perigee-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cluster, err := localcluster.Start(ctx, localcluster.Config{
		Dir: dir, Replicas: 3, Logger: a.logger, Broker: func(b *broker.Config) { b.SegmentSize = 16 << 20 },
	})
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, cluster.Close()) }()
	a.nameServers = []string{cluster.NameServer()}
	manager, err := a.connectAdmin(ctx)
	if err != nil {
		return err
	}
	defer manager.Close()
	client, err := a.connect(ctx)
	if err != nil {
		return err
	}
	defer client.Close()
	if _, err := manager.CreateTopic(ctx, admin.TopicSpec{Name: demoTopic}); err != nil {
		return err
	}
	a.note("Started a NameServer and three replicas, and created the topic %s.", demoTopic)
	if err := a.demoSend(ctx, client, cluster); err != nil {
		return err
	}
	if err := a.demoConsume(ctx, client); err != nil {
		return err
	}
	found, err := manager.Find(ctx, admin.Query{Topic: demoTopic, Key: demoKey})
	if err != nil {
		return err
	}
	if len(found.Messages) != len(demoSteps) {
		return fmt.Errorf("found %s with the key %s, but sent %d", count(len(found.Messages), "message"), demoKey, len(demoSteps))
	}
	a.note("Looked up the key %s:\n", demoKey)
	if err := a.printMatches(found.Messages); err != nil {
		return err
	}
	a.note("\nNext: perigee dev runs a cluster that keeps its data.")
	return nil
}

func (a *app) demoSend(ctx context.Context, client *perigee.Client, cluster *localcluster.Cluster) error {
	producer, err := client.NewProducer(perigee.ProducerConfig{})
	if err != nil {
		return err
	}
	defer producer.Close(ctx)
	for i, step := range demoSteps {
		if i == len(demoSteps)/2 {
			leader, err := cluster.Leader(ctx, "a")
			if err == nil {
				err = leader.Stop()
			}
			if err != nil {
				return err
			}
			a.note("Began to send, and stopped the leader, %s, half-way.", leader.Name())
		}
		for order := range demoOrders {
			m := perigee.Message{Topic: demoTopic, Key: fmt.Sprint("order-", order), Tag: step, Body: fmt.Appendf(nil, "order %d is %s", order, step)}
			if err := producer.SendAsync(ctx, &m, nil); err != nil {
				return err
			}
		}
	}
	if err := producer.Flush(ctx); err != nil {
		return err
	}
	a.note("Sent %s: %d steps for each of %s.", count(demoOrders*len(demoSteps), "message"), len(demoSteps), count(demoOrders, "order"))
	return nil
}

func (a *app) demoConsume(ctx context.Context, client *perigee.Client) error {
	consumer, err := client.NewConsumer(ctx, perigee.ConsumerConfig{Subscriptions: []perigee.Subscription{{Topic: demoTopic}}})
	if err != nil {
		return err
	}
	defer consumer.Close(ctx)
	seen := make(map[string]int, demoOrders)
	total := demoOrders * len(demoSteps)
	for got := 0; got < total; {
		messages, err := consumer.Poll(ctx, 0)
		if err != nil {
			return fmt.Errorf("consumed %d of %d messages: %w", got, total, err)
		}
		for _, m := range messages {
			if step := seen[m.Key]; step == len(demoSteps) || m.Tag != demoSteps[step] {
				return fmt.Errorf("%s came as step %d of %s", m.Tag, step+1, m.Key)
			}
			seen[m.Key]++
		}
		got += len(messages)
	}
	a.note("Consumed %s: none lost, none repeated, and every order's steps in sequence.", count(total, "message"))
	return nil
}
