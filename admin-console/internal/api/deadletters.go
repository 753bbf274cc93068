package api

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// maxSettled bounds the dead letters that one request resends or drops.
const maxSettled = 10_000

// Box says whose dead letters are meant.
type Box struct {
	GroupRef
	Transactions bool `query:"transactions" json:"transactions,omitempty" doc:"The group is a producer group, and its letters are unsettled transactions."`
}

func (b Box) box() admin.DeadLetterBox {
	return admin.DeadLetterBox{Group: b.Group, Transactions: b.Transactions}
}

type DeadLettersQuery struct {
	Box
	After string `query:"after" doc:"The next field of the page before."`
	Limit int    `query:"limit" doc:"50 by default, 500 at most. A page of large messages holds fewer."`
}

type DeadLetters struct {
	Letters []DeadLetter `json:"letters"`
	Total   int64        `json:"total" doc:"On all pages."`
	Next    string       `json:"next,omitempty" doc:"Set if a page follows."`
	GroupElsewhere
}

type DeadLetter struct {
	ID       string    `json:"id"`
	Attempts int       `json:"attempts"`
	Error    string    `json:"error"`
	Since    time.Time `json:"since"`
	Expires  time.Time `json:"expires"`
	Origin   *Receipt  `json:"origin,omitempty" doc:"Where it was first stored. A transaction never was."`
	Message  Content   `json:"message"`
	Parts    []Part    `json:"parts,omitempty" doc:"For a transaction with several messages or a delayed one: all of them. message is the first."`
}

// Part is one message of a transaction.
type Part struct {
	Due     *time.Time `json:"due,omitempty" doc:"Absent if it enters the topic at the commit."`
	Message Content    `json:"message"`
}

func partFrom(m perigee.DelayedMessage) Part {
	if m.At.IsZero() {
		return Part{Message: Content{m.Message}}
	}
	return Part{new(m.At.UTC()), Content{m.Message}}
}

func (s *Service) DeadLetters(ctx context.Context, in DeadLettersQuery) (out DeadLetters, err error) {
	query := admin.DeadLetterQuery{DeadLetterBox: in.box()}
	if query.Limit, err = checkLimit(in.Limit); err != nil {
		return out, err
	}
	if in.After != "" {
		if query.After, err = admin.ParseDeadLetterID(in.After); err != nil {
			return out, err
		}
	}
	client, err := s.admin(ctx)
	if err != nil {
		return out, err
	}
	page, err := client.DeadLetters(ctx, query)
	out.Total, out.Letters = page.Total, convert(page.Letters, func(l admin.DeadLetter) DeadLetter {
		letter := DeadLetter{ID: l.ID.String(), Attempts: l.Attempts, Error: l.Error, Since: l.Since.UTC(), Expires: l.Expires.UTC(), Message: Content{l.Message}}
		if !in.Transactions {
			letter.Origin = new(receiptFrom(l.Origin))
		}
		if len(l.Messages) > 1 || len(l.Messages) == 1 && !l.Messages[0].At.IsZero() {
			letter.Parts = convert(l.Messages, partFrom)
		}
		return letter
	})
	if in.Transactions { // which no group of this name reads
		in.Group = ""
	}
	if out.GroupElsewhere = s.groupElsewhere(ctx, in.Group); page.More {
		out.Next = out.Letters[len(out.Letters)-1].ID
	}
	return out, err
}

// ExportDeadLetters writes a DeadLetter on each line, and holds one page at a time.
func (s *Service) ExportDeadLetters(ctx context.Context, in Box) (Download, error) {
	query := DeadLettersQuery{Box: in, Limit: maxLimit}
	page, err := s.DeadLetters(ctx, query)
	return Download{Name: "dead-letters-" + in.Group + ".jsonl", Write: func(w io.Writer) (err error) {
		for lines := json.NewEncoder(w); err == nil; page, err = s.DeadLetters(ctx, query) {
			for _, letter := range page.Letters {
				if err := lines.Encode(letter); err != nil {
					return err
				}
			}
			if query.After = page.Next; page.Next == "" {
				break
			}
		}
		return err
	}}, err
}

type LetterIDs struct {
	IDs     []string `json:"ids" doc:"Those of the letters in the box now, or of the first 10,000. Send them to resend or drop just these."`
	Summary string   `json:"summary" doc:"How many that is, in words."`
}

// LetterIDs is the preview of resending or dropping all.
func (s *Service) LetterIDs(ctx context.Context, in Box) (LetterIDs, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return LetterIDs{}, err
	}
	ids, total, err := in.all(ctx, client)
	noun := "dead letter"
	if in.Transactions {
		noun = "transaction"
	}
	summary := humanize.Comma(int64(len(ids))) + " " + english.PluralWord(len(ids), noun, "")
	if len(ids) == maxSettled && total > maxSettled {
		summary = fmt.Sprintf("the first %s of %s", summary, humanize.Comma(total))
	}
	return LetterIDs{convert(ids, admin.DeadLetterID.String), summary}, err
}

type SettleRequest struct {
	Box
	IDs []string `json:"ids,omitempty" doc:"10,000 at most."`
	All bool     `json:"all,omitempty" doc:"Instead of ids: the letters in the box now, or the first 10,000."`
}

type Settled struct {
	Settled  int             `json:"settled"`
	Failures []LetterFailure `json:"failures"`
}

type LetterFailure struct {
	ID    string `json:"id"`
	Error string `json:"error"`
}

type settler func(*admin.Client, context.Context, admin.DeadLetterBox, []admin.DeadLetterID) ([]admin.DeadLetterResult, error)

func (s *Service) ResendDeadLetters(ctx context.Context, in SettleRequest) (Settled, error) {
	return s.settle(ctx, in, (*admin.Client).ResendDeadLetters)
}

func (s *Service) DropDeadLetters(ctx context.Context, in SettleRequest) (Settled, error) {
	return s.settle(ctx, in, (*admin.Client).DropDeadLetters)
}

// settle fails only if no letter could be settled.
func (s *Service) settle(ctx context.Context, in SettleRequest, how settler) (Settled, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return Settled{}, err
	}
	ids, err := in.letters(ctx, client)
	if err != nil {
		return Settled{}, err
	}
	seen := make(map[admin.DeadLetterID]bool)
	ids = slices.DeleteFunc(ids, func(id admin.DeadLetterID) bool {
		repeated := seen[id]
		seen[id] = true
		return repeated
	})
	results, err := how(client, ctx, in.box(), ids)
	out := Settled{Failures: []LetterFailure{}}
	for _, r := range results {
		if r.Err == nil {
			out.Settled, err = out.Settled+1, nil
		} else {
			out.Failures = append(out.Failures, LetterFailure{r.ID.String(), r.Err.Error()})
		}
	}
	return out, err
}

// letters lists all before any is resent, so that one which dies again is not resent twice.
func (in SettleRequest) letters(ctx context.Context, client *admin.Client) (ids []admin.DeadLetterID, err error) {
	if in.All == (len(in.IDs) > 0) || len(in.IDs) > maxSettled {
		return nil, invalid("select from 1 to %d dead letters, or else all", maxSettled)
	}
	for _, text := range in.IDs {
		id, err := admin.ParseDeadLetterID(text)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	if in.All {
		ids, _, err = in.all(ctx, client)
	}
	return ids, err
}

// all returns the box's first letters, as many as one request settles, and how many it has.
func (b Box) all(ctx context.Context, client *admin.Client) (ids []admin.DeadLetterID, total int64, err error) {
	query := admin.DeadLetterQuery{DeadLetterBox: b.box()}
	for more := true; more && len(ids) < maxSettled; {
		query.Limit = min(maxLimit, maxSettled-len(ids))
		page, err := client.DeadLetters(ctx, query)
		if err != nil {
			return nil, 0, err
		}
		for _, letter := range page.Letters {
			ids, query.After = append(ids, letter.ID), letter.ID
		}
		more, total = page.More, page.Total
	}
	return ids, total, nil
}
