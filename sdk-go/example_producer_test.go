package perigee_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

func ExampleProducer_Send() {
	ctx := context.Background()
	client, err := perigee.Connect(ctx, perigee.Config{NameServers: []string{"127.0.0.1:7870"}})
	if err != nil {
		log.Print(err)
		return
	}
	defer client.Close()
	producer, err := client.NewProducer(perigee.ProducerConfig{})
	if err != nil {
		log.Print(err)
		return
	}
	defer producer.Close(ctx)

	receipt, err := producer.Send(ctx, &perigee.Message{Topic: "orders", Key: "order-17", Body: []byte("paid")})
	switch {
	case errors.Is(err, perigee.ErrOutcomeUnknown):
		log.Print("may or may not be stored: ", err)
	case err != nil:
		log.Print("not stored: ", err)
	default:
		fmt.Println("stored as", receipt.ID, "at offset", receipt.Offset, "of queue", receipt.Queue)
	}
}

func ExampleProducer_SendAsync() {
	var client *perigee.Client // from perigee.Connect
	ctx := context.Background()
	producer, err := client.NewProducer(perigee.ProducerConfig{Compression: perigee.LZ4})
	if err != nil {
		log.Fatal(err)
	}

	failed := 0
	done := func(_ perigee.Receipt, err error) { // callbacks run one at a time
		if err != nil {
			failed++
		}
	}
	message := perigee.Message{Topic: "clicks"}
	for i := range 1_000_000 {
		message.Body = fmt.Appendf(message.Body[:0], "click %d", i) // the message is copied, so it can be reused
		if err := producer.SendAsync(ctx, &message, done); err != nil {
			log.Fatal(err)
		}
	}
	if err := producer.Close(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(failed, "failed")
}

func ExampleProducer_SendBatch() {
	var producer *perigee.Producer // from Client.NewProducer
	results, _ := producer.SendBatch(context.Background(), []perigee.Message{
		{Topic: "orders", Key: "order-17", Body: []byte("packed")},
		{Topic: "orders", Key: "order-17", Body: []byte("shipped")},
	})
	for i, result := range results {
		if result.Err != nil {
			log.Printf("message %d: %v", i, result.Err)
		}
	}
}

func ExampleProducerConfig_selector() {
	var client *perigee.Client // from perigee.Connect
	producer, err := client.NewProducer(perigee.ProducerConfig{
		Selector: func(m perigee.Message, queues int) int {
			if m.Tag == "urgent" {
				return 0
			}
			return queues - 1
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer producer.Close(context.Background())
}
