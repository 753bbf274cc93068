package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/parking"
)

// maxLetters bounds a page, and one request to resend or drop.
const maxLetters = 1000

// DeadLetterID names a dead letter. It has String, MarshalText and UnmarshalText methods. That of an
// unsettled transaction has the same text as its perigee.TransactionID.
type DeadLetterID struct{ parking.ID }

// ParseDeadLetterID reads what DeadLetterID.String wrote.
func ParseDeadLetterID(text string) (DeadLetterID, error) {
	id, err := parking.ParseID(text)
	return DeadLetterID{id}, err
}

// DeadLetterBox says whose dead letters are meant.
type DeadLetterBox struct {
	Group string
	// Transactions says that Group is a producer group, whose letters are the transactions that no
	// check-back settled. Otherwise it is a consumer group.
	Transactions bool
}

func (b DeadLetterBox) toWire() (*wire.DeadLetterBox, error) {
	kind := names.ConsumerGroup
	if b.Transactions {
		kind = names.ProducerGroup
	}
	return &wire.DeadLetterBox{Group: b.Group, Transactions: b.Transactions}, kind.Check(b.Group)
}

// DeadLetter is a message that a consumer group gave up on, or that of an unsettled transaction.
type DeadLetter struct {
	ID      DeadLetterID
	Message perigee.Message
	// Messages is set for a transaction, of which Message is the first.
	Messages []perigee.DelayedMessage
	// Origin is where the message was first stored. It is zero for a transaction, which never was.
	Origin perigee.Receipt
	// Attempts counts the failed deliveries, and Error is the last one's, cut to 1 KiB.
	Attempts int
	Error    string
	// Since is when the message became a dead letter, or its transaction began.
	Since   time.Time
	Expires time.Time
}

// DeadLetterQuery selects a page of dead letters.
type DeadLetterQuery struct {
	DeadLetterBox
	// Topic, if set, leaves out the letters of other topics.
	Topic string
	// After, if set, is the last letter of the page before. It need not exist any more.
	After DeadLetterID
	// Limit is from 1 to 1,000; the default is 100. A page of large messages holds fewer.
	Limit int
}

// DeadLetterPage is some dead letters: broker group by broker group, and oldest first in each.
type DeadLetterPage struct {
	Letters []DeadLetter
	// More says that another page follows. Letters is then not empty.
	More bool
	// Total counts the letters on all pages.
	Total int64
}

// DeadLetters returns a page of dead letters. It fails if a broker group that may hold some is down.
func (c *Client) DeadLetters(ctx context.Context, query DeadLetterQuery) (page DeadLetterPage, err error) {
	limit := cmp.Or(query.Limit, 100)
	if limit < 1 || limit > maxLetters {
		return page, errcode.New(errcode.InvalidArgument, "a page has from 1 to %d dead letters, not %d", maxLetters, limit)
	}
	var request wire.ListDeadLettersRequest
	if request.Box, err = query.toWire(); err != nil {
		return page, err
	}
	groups, err := c.letterHolders(ctx, query.Topic, &request)
	if err != nil {
		return page, err
	}
	var after parking.Place
	if query.After != (DeadLetterID{}) {
		if after, err = parking.Locate(ctx, c.cluster, query.After.ID); err != nil {
			return page, err
		}
	}
	for _, g := range groups {
		// A group that is not on this page is asked only for its total.
		onPage := !page.More && (after.Group == nil || g.Name >= after.Group.Name)
		request.First, request.Limit = 0, int32(max(limit-len(page.Letters), 1))
		if !onPage {
			request.First = 1<<63 - 1
		} else if g == after.Group {
			request.First = after.ID.Number + 1
		}
		response, err := cluster.Call(ctx, g, c.cluster.Schedule.ListDeadLetters, &request)
		// All of a page may have been settled while the broker read it.
		for err == nil && len(response.Letters) == 0 && response.Next != nil && *response.Next > request.First {
			request.First = *response.Next
			response, err = cluster.Call(ctx, g, c.cluster.Schedule.ListDeadLetters, &request)
		}
		if err == nil {
			err = page.add(response, g, &request, limit)
		}
		if err != nil {
			return DeadLetterPage{}, err
		}
	}
	return page, nil
}

// letterHolders returns, by name, the broker groups that host a topic or any, and fills in their request.
func (c *Client) letterHolders(ctx context.Context, topic string, request *wire.ListDeadLettersRequest) (groups []*cluster.Group, err error) {
	if topic != "" {
		route, err := c.cluster.FreshTopic(ctx, topic)
		if err != nil {
			return nil, err
		}
		request.ClusterID, request.TopicID = route.ClusterID, route.Topic.ID
		return route.Hosts(), nil
	}
	// By the layouts, which also name the groups that are down.
	info, hosts, err := c.cluster.SurveyHosts(ctx)
	if err != nil {
		return nil, err
	}
	request.ClusterID = info.ID
	for _, name := range hosts {
		groups = append(groups, c.cluster.Group(name))
	}
	return groups, nil
}

func (p *DeadLetterPage) add(response *wire.ListDeadLettersResponse, g *cluster.Group, request *wire.ListDeadLettersRequest, limit int) error {
	p.Total += response.Total
	p.More = p.More || response.Next != nil || len(p.Letters)+len(response.Letters) > limit
	for _, l := range response.Letters[:min(len(response.Letters), limit-len(p.Letters))] {
		letter := DeadLetter{
			ID: DeadLetterID{parking.NewID(request.ClusterID, g, l.ID)}, Attempts: int(l.Attempts), Error: l.Error,
			Since: time.UnixMilli(l.Time), Expires: time.UnixMilli(l.Expires),
		}
		source := message.Source{Topic: l.Topic, OnSystemHeader: func(_ *message.Received, name, value string) {
			message.ReadOrigin(&letter.Origin, name, value)
		}}
		decoded, err := source.Append(nil, &wire.StoredBatch{Data: l.Message}, 0)
		if err != nil {
			return err
		}
		if letter.Message = decoded[0].Message; request.Box.Transactions {
			for _, m := range parking.TimedOf(decoded, l.Dues) {
				letter.Messages = append(letter.Messages, perigee.DelayedMessage{Message: m.Message, At: m.At})
			}
		}
		p.Letters = append(p.Letters, letter)
	}
	return nil
}

// DeadLetterResult is what became of one dead letter.
type DeadLetterResult struct {
	ID DeadLetterID
	// Err matches perigee.ErrMessageNotFound if the box has no such letter, and perigee.ErrAlreadyDecided if
	// it went the other way. Asking again for what was done within the last hour succeeds, and does nothing.
	Err error
}

// ResendDeadLetters delivers dead letters again, to their group alone and as a first attempt, and takes them
// out of the box. It commits transactions. There is a result for each id; the error is nil only if all are.
func (c *Client) ResendDeadLetters(ctx context.Context, box DeadLetterBox, ids []DeadLetterID) ([]DeadLetterResult, error) {
	return c.settleLetters(ctx, box, ids, true)
}

// DropDeadLetters discards dead letters, and rolls transactions back. Its results are as ResendDeadLetters's.
func (c *Client) DropDeadLetters(ctx context.Context, box DeadLetterBox, ids []DeadLetterID) ([]DeadLetterResult, error) {
	return c.settleLetters(ctx, box, ids, false)
}

func (c *Client) settleLetters(ctx context.Context, box DeadLetterBox, ids []DeadLetterID, resend bool) ([]DeadLetterResult, error) {
	wireBox, err := box.toWire()
	results, places := make([]DeadLetterResult, len(ids)), make([]parking.Place, len(ids))
	byGroup := make(map[*cluster.Group][]int)
	for i, id := range ids {
		if results[i] = (DeadLetterResult{id, err}); err == nil {
			if places[i], results[i].Err = parking.Locate(ctx, c.cluster, id.ID); results[i].Err == nil {
				byGroup[places[i].Group] = append(byGroup[places[i].Group], i)
			}
		}
	}
	for g, indexes := range byGroup {
		var failure error // of a whole request, after which the group is not asked again
		for chunk := range slices.Chunk(indexes, maxLetters) {
			response := &wire.SettleDeadLettersResponse{}
			if failure == nil {
				request := &wire.SettleDeadLettersRequest{ClusterID: places[chunk[0]].ClusterID, Box: wireBox, Resend: resend}
				for _, i := range chunk {
					request.Ids = append(request.Ids, places[i].ID)
				}
				response, failure = cluster.Call(ctx, g, c.cluster.Schedule.SettleDeadLetters, request)
			}
			for _, i := range chunk {
				results[i].Err = failure
			}
			if failure != nil {
				continue
			}
			for _, f := range response.Failures {
				if f.Item >= 0 && int(f.Item) < len(chunk) && f.Failure != nil {
					results[chunk[f.Item]].Err = errcode.From(f.Failure)
				}
			}
		}
	}
	for _, result := range results {
		err = cmp.Or(err, result.Err)
	}
	return results, err
}
