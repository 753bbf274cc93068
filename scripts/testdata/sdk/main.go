// This program knows only sdk-go. It sends a message through the NameServer given, consumes it, and prints it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func main() {
	if err := run(perigee.Config{NameServers: os.Args[1:]}); err != nil {
		log.Fatal(err)
	}
}

func run(config perigee.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	manager, err := admin.Connect(ctx, config)
	if err != nil {
		return err
	}
	defer manager.Close()
	if _, err := manager.CreateTopic(ctx, admin.TopicSpec{Name: "outside"}); err != nil {
		return err
	}

	client, err := perigee.Connect(ctx, config)
	if err != nil {
		return err
	}
	defer client.Close()
	producer, err := client.NewProducer(perigee.ProducerConfig{})
	if err != nil {
		return err
	}
	_, err = producer.Send(ctx, &perigee.Message{Topic: "outside", Key: "order-17", Body: []byte("paid")})
	if err := errors.Join(err, producer.Close(ctx)); err != nil {
		return err
	}

	consumer, err := client.NewConsumer(ctx, perigee.ConsumerConfig{Group: "outside", Subscriptions: []perigee.Subscription{{Topic: "outside"}}})
	if err != nil {
		return err
	}
	messages, err := consumer.Poll(ctx, 10)
	for _, m := range messages {
		fmt.Printf("%s %s\n", m.Key, m.Body)
	}
	return errors.Join(err, consumer.Close(ctx))
}
