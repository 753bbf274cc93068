package admin_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func ExampleClient_CreateTopic() {
	ctx := context.Background()
	client, err := admin.Connect(ctx, perigee.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	_, err = client.CreateTopic(ctx, admin.TopicSpec{Name: "orders", Queues: 16})
	if err != nil && !errors.Is(err, perigee.ErrTopicExists) {
		log.Print(err)
	}
}

func ExampleClient_Find() {
	var client *admin.Client // from admin.Connect
	matches, err := client.Find(context.Background(), admin.Query{Topic: "orders", Key: "order-17", Since: time.Now().Add(-time.Hour)})
	if err != nil {
		log.Fatal(err)
	}
	for _, m := range matches.Messages {
		fmt.Printf("%v %q\n", m.StoredAt, m.Body)
	}
	if matches.Truncated {
		fmt.Println("and more")
	}
}

func ExampleClient_ClusterStatus() {
	var client *admin.Client // from admin.Connect
	status, err := client.ClusterStatus(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	for _, group := range status.Groups {
		if !group.Writable() {
			fmt.Println("broker group", group.Name, "takes no writes:", group.Refusal)
		}
	}
}
