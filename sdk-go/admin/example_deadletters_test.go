package admin_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func ExampleClient_ResendDeadLetters() {
	ctx := context.Background()
	client, err := admin.Connect(ctx, perigee.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	query := admin.DeadLetterQuery{DeadLetterBox: admin.DeadLetterBox{Group: "billing"}}
	var timedOut []admin.DeadLetterID
	for more := true; more; {
		page, err := client.DeadLetters(ctx, query)
		if err != nil {
			log.Print(err)
			return
		}
		for _, letter := range page.Letters {
			if query.After = letter.ID; strings.Contains(letter.Error, "timeout") {
				timedOut = append(timedOut, letter.ID)
			}
		}
		more = page.More
	}
	results, _ := client.ResendDeadLetters(ctx, query.DeadLetterBox, timedOut)
	for _, result := range results {
		fmt.Println(result.ID, result.Err)
	}
}
