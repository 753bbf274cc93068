package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// countsAtOnce bounds the calls that CountDeadLetters has in flight to one broker group.
const countsAtOnce = 16

// TopicTotal counts the messages of one topic on one broker group.
type TopicTotal struct {
	// Generation is the topic's.
	Generation  int64
	BrokerGroup string
	// Written counts all that its queues have ever held, so that two readings give a rate.
	Written, Retained int64
}

// Totals counts the messages of every topic that has had any, with one call to each registered broker group.
// If some of those fail, it returns the totals of the others beside the error.
func (c *Client) Totals(ctx context.Context) ([]TopicTotal, error) {
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return nil, err
	}
	request := &wire.TopicTotalsRequest{ClusterID: survey.Cluster.ID}
	shares, errs := inParallel(survey.Cluster.Groups, func(g *wire.BrokerGroup) (share []TopicTotal, err error) {
		reply, err := cluster.CallWith(ctx, c.cluster.Group(g.Name), describePolicy, c.cluster.Broker.TopicTotals, request)
		if err != nil {
			return nil, err
		}
		for _, t := range reply.Topics {
			share = append(share, TopicTotal{Generation: t.TopicID, BrokerGroup: g.Name, Written: t.End, Retained: t.End - t.Start})
		}
		return share, nil
	})
	return slices.Concat(shares...), errors.Join(errs...)
}

// BoxTotal counts the letters of one box.
type BoxTotal struct {
	DeadLetterBox
	Letters int64
}

// DeadLetterBoxes returns every box that holds letters, by group, with one call to each broker group. A box outlasts its
// consumer group. If some calls fail, it returns what the other broker groups hold beside the error, which matches
// ErrUpgradeNeeded if one of them is of the first release. It needs the monitor right.
func (c *Client) DeadLetterBoxes(ctx context.Context) (boxes []BoxTotal, err error) {
	info, hosts, err := c.cluster.SurveyHosts(ctx)
	if err != nil {
		return nil, err
	}
	request := &wire.CountParkedRequest{ClusterID: info.ID, Boxes: true}
	shares, errs := inParallel(hosts, func(host string) ([]*wire.BoxTotal, error) {
		reply, err := cluster.CallWith(ctx, c.cluster.Group(host), describePolicy, c.cluster.Schedule.CountParked, request)
		if errors.Is(err, errcode.TopicNotFound) {
			err = errcode.New(errcode.Unsupported, "it cannot list its dead letters until it is upgraded")
		}
		if err != nil {
			return nil, fmt.Errorf("broker group %s: %w", host, err)
		}
		return reply.Boxes, nil
	})
	places := make(map[DeadLetterBox]int)
	for _, share := range slices.Concat(shares...) {
		box := DeadLetterBox{Group: share.GetBox().GetGroup(), Transactions: share.GetBox().GetTransactions()}
		if _, seen := places[box]; !seen {
			places[box], boxes = len(boxes), append(boxes, BoxTotal{DeadLetterBox: box})
		}
		boxes[places[box]].Letters += share.Letters
	}
	slices.SortStableFunc(boxes, func(a, b BoxTotal) int { return cmp.Compare(a.Group, b.Group) })
	return boxes, errors.Join(errs...)
}

// CountDeadLetters returns how many letters each box holds on the registered broker groups. If some of those
// fail, it returns what the others hold beside the error.
func (c *Client) CountDeadLetters(ctx context.Context, boxes []DeadLetterBox) ([]int64, error) {
	counts := make([]int64, len(boxes))
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return counts, err
	}
	shares, errs := inParallel(survey.Cluster.Groups, func(g *wire.BrokerGroup) (share []int64, err error) {
		for chunk := range slices.Chunk(boxes, countsAtOnce) {
			totals, errs := inParallel(chunk, func(box DeadLetterBox) (int64, error) {
				wireBox, err := box.toWire()
				if err != nil {
					return 0, err
				}
				request := &wire.ListDeadLettersRequest{ClusterID: survey.Cluster.ID, Box: wireBox, First: math.MaxInt64, Limit: 1}
				reply, err := cluster.CallWith(ctx, c.cluster.Group(g.Name), describePolicy, c.cluster.Schedule.ListDeadLetters, request)
				if err != nil {
					return 0, err
				}
				return reply.Total, nil
			})
			if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
				return share, errs[i]
			}
			share = append(share, totals...)
		}
		return share, nil
	})
	for _, share := range shares {
		for i, total := range share {
			counts[i] += total
		}
	}
	return counts, errors.Join(errs...)
}
