package perigee_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// A handler consumer that runs until an interrupt. A message that fails returns after a delay.
func ExampleClient_Handle() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	client, err := perigee.Connect(ctx, perigee.Config{})
	if err != nil {
		log.Print(err)
		return
	}
	defer client.Close()

	config := perigee.HandlerConfig{ConsumerConfig: perigee.ConsumerConfig{
		Group:         "billing",
		Subscriptions: []perigee.Subscription{{Topic: "orders"}},
	}}
	consumer, err := client.Handle(ctx, config, func(_ context.Context, m *perigee.Received) error {
		_, err := fmt.Printf("attempt %d at %s\n", m.Attempt, m.Body)
		return err
	})
	if err != nil {
		log.Print(err)
		return
	}
	select {
	case <-ctx.Done():
	case <-consumer.Done():
		log.Print(consumer.Err())
	}
	closing, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	if err := consumer.Close(closing); err != nil {
		log.Print(err)
	}
}

// Each key's messages are handled in order. One that has failed ten retries becomes a dead letter.
func ExampleClient_Handle_ordered() {
	var client *perigee.Client // from Connect
	ctx := context.Background()

	consumer, err := client.Handle(ctx, perigee.HandlerConfig{
		ConsumerConfig: perigee.ConsumerConfig{Group: "ledger", Ordered: true, Subscriptions: []perigee.Subscription{{Topic: "payments"}}},
		MaxRetries:     10,
		RetryDelays:    []time.Duration{100 * time.Millisecond, time.Second, 10 * time.Second},
	}, func(_ context.Context, m *perigee.Received) error {
		_, err := fmt.Printf("account %s: %s\n", m.Key, m.Body)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close(ctx)
}

// Every member gets every message. With a stable name, a member resumes where it stopped.
func ExampleClient_Handle_broadcast() {
	var client *perigee.Client // from Connect
	ctx := context.Background()

	consumer, err := client.Handle(ctx, perigee.HandlerConfig{ConsumerConfig: perigee.ConsumerConfig{
		Group: "caches", Broadcast: true, Name: "web-3",
		Subscriptions: []perigee.Subscription{{Topic: "invalidations", From: perigee.Latest()}},
	}}, func(_ context.Context, m *perigee.Received) error {
		fmt.Println("evict", m.Key)
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close(ctx)
}

// A loop of Poll, work and Commit, on the messages that pass a filter.
func ExampleClient_NewConsumer() {
	var client *perigee.Client // from Connect
	ctx := context.Background()

	consumer, err := client.NewConsumer(ctx, perigee.ConsumerConfig{
		Group:         "audit",
		Subscriptions: []perigee.Subscription{{Topic: "orders", Tags: []string{"paid", "refunded"}, Where: "amount > 1000"}},
		OnGap:         func(g perigee.Gap) { log.Printf("missed %d messages of queue %d", g.End-g.First, g.Queue) },
	})
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close(ctx)
	for {
		messages, err := consumer.Poll(ctx, 500)
		if err != nil {
			log.Print(err)
			return
		}
		for _, m := range messages {
			fmt.Printf("%s\n", m.Body)
		}
		if err := consumer.Commit(ctx); err != nil {
			log.Print("some of these may come again: ", err)
		}
	}
}

// Without a group, a consumer reads by itself and leaves no trace.
func ExampleConsumer_Seek() {
	var client *perigee.Client // from Connect
	ctx := context.Background()

	consumer, err := client.NewConsumer(ctx, perigee.ConsumerConfig{Subscriptions: []perigee.Subscription{{Topic: "orders", From: perigee.Latest()}}})
	if err != nil {
		log.Fatal(err)
	}
	defer consumer.Close(ctx)
	if err := consumer.Seek(ctx, "orders", perigee.AtTime(time.Now().Add(-time.Hour))); err != nil {
		log.Print(err)
		return
	}
	messages, err := consumer.Poll(ctx, 10)
	fmt.Println(len(messages), err)
}
