package traffic

import (
	"context"
	"slices"
	"strings"
	"testing"
)

// replay is a client that reads the messages with some numbers, queue by queue.
type replay struct {
	idle
	queues [][]int64
}

func (c replay) Read(_ context.Context, _ Topic, deliver DeliverFrom) error {
	for queue, numbers := range c.queues {
		for _, i := range numbers {
			deliver(queue, nil, Body(i, c.size))
		}
	}
	return nil
}

func TestEachQueueMustKeepItsOrder(t *testing.T) {
	const batch = 100
	for name, change := range map[string]func(queue []int64){
		"":                     func([]int64) {},
		"the first two":        func(q []int64) { q[0], q[1] = q[1], q[0] },
		"the last two":         func(q []int64) { slices.Reverse(q[len(q)-2:]) },
		"the first comes last": func(q []int64) { copy(q, append(slices.Clone(q[1:]), q[0])) },
		"a batch overtakes":    func(q []int64) { copy(q, slices.Concat(q[batch:2*batch], q[:batch])) },
	} {
		// The last job is long enough for its bodies to repeat.
		for _, job := range []Job{{Messages: 1000, Size: 1024}, {First: period - 500, Messages: 1000, Size: 120}, {First: 7, Messages: period + 5000, Size: 8}} {
			job.Topic.Queues = 3
			client := replay{idle{job.Size}, make([][]int64, job.Topic.Queues)}
			for i := range job.Messages {
				queue := &client.queues[i/batch%3]
				*queue = append(*queue, job.First+i)
			}
			change(client.queues[1])
			outcome, err := Loops{client}.Consume(t.Context(), job)
			if err != nil {
				t.Fatal(err)
			}
			if err := job.Check(outcome); (err == nil) != (name == "") || err != nil && !strings.Contains(err.Error(), "1 of 3 queues") {
				t.Errorf("%q in %+v: Check returned %v", name, job, err)
			}
		}
	}
}
