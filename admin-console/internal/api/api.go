// Package api is what the console can do, as operations that know nothing of HTTP. Their inputs and results
// are the JSON API's types, and the pages are drawn from the same results.
//
// A field of an input comes from the request's path, its query or its JSON body, as its tag says. A doc tag
// goes into the OpenAPI document.
package api

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/monitor"
	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/internal/callers"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

const (
	defaultLimit = 50
	maxLimit     = 500
)

// Service is safe for concurrent use.
type Service struct {
	monitor *monitor.Monitor
	callers *callers.Pool
	// advice is by consumer group, and statuses by topic.
	advice   recent[string, []Advice]
	statuses recent[string, workflow.Status]
}

func New(m *monitor.Monitor, c *callers.Pool) *Service { return &Service{monitor: m, callers: c} }

// Changed makes the lists show what an operation has just changed.
func (s *Service) Changed() {
	s.monitor.Changed()
	s.advice.drop()
	s.statuses.drop()
}

func (s *Service) admin(ctx context.Context) (*admin.Client, error) {
	clients, err := s.monitor.Clients(ctx)
	return clients.Admin, err
}

// do runs an operation that has no result.
func (s *Service) do(ctx context.Context, operation func(*admin.Client) error) (None, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return None{}, err
	}
	return None{}, operation(client)
}

// None is the input or result of an operation that has none.
type None struct{}

// Listing selects a page of a list.
type Listing struct {
	Search string `query:"q" doc:"Part of a name, in any case."`
	Sort   string `query:"sort" doc:"name (the default), or a numeric field of the items, largest first."`
	Page   int    `query:"page" doc:"From 1."`
	Limit  int    `query:"limit" doc:"Items on a page: 50 by default, 500 at most."`
}

// Paging says which part of a list a page is.
type Paging struct {
	Page  int `json:"page"`
	Pages int `json:"pages"`
	Total int `json:"total" doc:"Matching items on all pages."`
}

// orders are the numbers that a list can be sorted by.
type orders[Item any] map[string]func(Item) float64

// list filters, sorts and pages items, which are by name and which it may reorder.
func list[Item any](items []Item, in Listing, name func(Item) string, by orders[Item]) ([]Item, Paging, error) {
	limit, err := checkLimit(in.Limit)
	if err != nil {
		return nil, Paging{}, err
	}
	if in.Page < 0 {
		return nil, Paging{}, invalid("page is %d; pages count from 1", in.Page)
	}
	search := strings.ToLower(strings.TrimSpace(in.Search))
	items = slices.DeleteFunc(items, func(item Item) bool { return !strings.Contains(strings.ToLower(name(item)), search) })
	if number := by[in.Sort]; number != nil {
		slices.SortStableFunc(items, func(a, b Item) int { return cmp.Compare(number(b), number(a)) })
	} else if in.Sort != "" && in.Sort != "name" {
		return nil, Paging{}, invalid("this list cannot be sorted by %.40q", in.Sort)
	}
	paging := Paging{Total: len(items), Pages: max((len(items)+limit-1)/limit, 1)}
	paging.Page = min(max(in.Page, 1), paging.Pages)
	first := (paging.Page - 1) * limit
	return items[first:min(first+limit, len(items))], paging, nil
}

func checkLimit(limit int) (int, error) {
	if limit < 0 || limit > maxLimit {
		return 0, invalid("the limit is %d; it must be from 1 to %d", limit, maxLimit)
	}
	return cmp.Or(limit, defaultLimit), nil
}

// parseTime reads a time as a person types it. Empty text is the zero time. The field until includes its day.
func parseTime(field, text string) (time.Time, error) {
	parse := units.ParseMoment
	if field == "until" {
		parse = units.ParseUntil
	}
	if text = strings.TrimSpace(text); text == "" {
		return time.Time{}, nil
	}
	t, err := parse(text, time.Now())
	if err != nil {
		return t, invalid("%s: %v", field, err)
	}
	return t, nil
}

// parseDuration reads one such as 30s. Empty text is zero.
func parseDuration(field, text string) (time.Duration, error) {
	if text == "" {
		return 0, nil
	}
	d, err := units.ParseDuration(strings.TrimSpace(text))
	if err != nil {
		return 0, invalid("%s is %.60q; %v", field, text, err)
	}
	return d, nil
}

// parseInvisible returns zero for empty text alone, since the brokers take zero for the default.
func parseInvisible(text string) (time.Duration, error) {
	d, err := parseDuration("invisible", text)
	if err == nil && text != "" && d == 0 {
		err = invalid("invisible is %.60q; it must be above zero, or left out", text)
	}
	return d, err
}

func invalid(format string, args ...any) error {
	return errcode.New(errcode.InvalidArgument, format, args...)
}

// textOf returns an error's text, which is empty for nil.
func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func convert[From, To any](from []From, one func(From) To) []To {
	to := make([]To, len(from))
	for i, item := range from {
		to[i] = one(item)
	}
	return to
}

// listOf keeps a list that is empty from becoming null in JSON.
func listOf[Item any](items []Item) []Item { return append([]Item{}, items...) }

// Size is a size as a person types it. In JSON it may also be a number, as replies give it.
type Size string

func (s *Size) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(s)) != nil {
		*s = Size(data) // its parser refuses all but a number
	}
	return nil
}

// parseField returns nil for a field that was left empty.
func parseField[T any](name, text string, parse func(string) (*T, error)) (*T, error) {
	if text = strings.TrimSpace(text); text == "" {
		return nil, nil
	}
	value, err := parse(text)
	if err != nil {
		return nil, invalid("%s: %v", name, err)
	}
	return value, nil
}

// basisNumbers reads a list of numbers, none of which is negative.
func basisNumbers(text, separator string) (numbers []int64, ok bool) {
	for part := range strings.SplitSeq(text, separator) {
		n, err := strconv.ParseUint(part, 10, 63)
		if err != nil {
			return nil, false
		}
		numbers = append(numbers, int64(n))
	}
	return numbers, true
}

var errBadBasis = invalid("give the basis of a preview, unchanged")
