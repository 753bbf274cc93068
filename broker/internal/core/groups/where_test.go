package groups

import (
	"slices"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/statetest"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// filer is a part whose one command appends a batch to the first queue of topic t.
type filer struct{ table *topics.Table }

func (filer) LastCommand() uint8                   { return command.Sessions.First }
func (filer) Snapshot() []byte                     { return nil }
func (filer) Restore(*engine.Engine, []byte) error { return nil }

func (f filer) Apply(e replication.Entry) (frame.Struct, error) {
	_, err := f.table.Append(f.table.Named("t").Queue(0), e, e.Data)
	return nil, err
}

func TestWhereAMessageStands(t *testing.T) {
	t.Parallel()
	catalog, machine := topics.New("a"), new(state.Machine)
	table := consumers.NewTable(catalog, 1)
	machine.Add(command.Topics, catalog)
	machine.Add(command.Sessions, filer{catalog})
	machine.Add(command.Groups, table)
	log := statetest.Open(t, machine)
	cache, err := reading.NewCache(1<<20, reading.Buffers{Get: func(size int) []byte { return make([]byte, 0, size) }, Put: func([]byte) {}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cache.Close)
	s := &Service{Config: Config{Table: table, Topics: catalog, Reader: &reading.Reader{Log: log, Topics: catalog, Cache: cache}}}
	log.Must(command.New(topics.FoundCluster, &records.FoundCluster{ClusterID: 1, Home: "a"}))
	log.Must(command.New(topics.CreateTopic, &wire.CreateTopicRequest{Name: "t", Queues: 1, Groups: []string{"a"}}))
	var messages []batch.Message
	for _, tag := range "xxyxxx" {
		messages = append(messages, batch.Message{Tag: string(tag)})
	}
	log.Must(replication.Proposal{Command: command.Sessions.First, Data: statetest.Batch(messages...)})

	// Both groups begin at offset 1, and want the tag x.
	track := consumers.TrackID{TopicID: catalog.Named("t").ID}
	for _, name := range []string{"leased", "shared"} {
		a := &consumers.Admission{
			Client: consumers.Client{Group: name, Instance: 1, Name: "m", Shared: name == "shared"},
			Topics: []*wire.MemberTopic{{TopicID: track.TopicID, Filter: &wire.Filter{Tags: []string{"x"}}}},
			Places: []*groupstate.FirstPlace{{TopicID: track.TopicID, Start: &wire.Place{}, Queues: []*groupstate.QueuePlace{{Offset: 1}}}},
		}
		log.Must(a.Proposal(1))
	}
	expect := func(group string, want ...consumers.Whereabouts) {
		t.Helper()
		var got []consumers.Whereabouts
		for offset := range int64(len(messages)) {
			w, err := s.Where(group, "", track, offset)
			if err != nil {
				t.Fatal(err)
			}
			got = append(got, w)
		}
		if !slices.Equal(got, want) {
			t.Errorf("in group %s the messages are %+v, want %+v", group, got, want)
		}
	}
	var (
		early, passed = consumers.Whereabouts{Stage: consumers.BeforeStart}, consumers.Whereabouts{Stage: consumers.PassedOver}
		done, waiting = consumers.Whereabouts{Stage: consumers.Finished}, consumers.Whereabouts{Stage: consumers.Waiting}
		moving        = consumers.Whereabouts{Stage: consumers.Waiting, Hold: wire.Hold_Moving}
		owned         = consumers.Whereabouts{Stage: consumers.InFlight, Member: "m"}
	)
	expect("leased", early, moving, passed, moving, moving, moving)
	queue := &wire.QueueRef{TopicID: track.TopicID}
	log.Must(command.New(consumers.GrantLeases, &groupstate.Grant{Group: "leased", Instance: 1, Queues: []*wire.QueueRef{queue}}))
	token := 1<<40 + int64(len(log.Proposals))
	log.Must(command.New(consumers.CommitOffsets, &wire.CommitOffsetsRequest{
		Member: &wire.MemberRef{Group: "leased", Instance: 1}, Sequence: 1,
		Queues: []*wire.QueueCommit{{Queue: queue, Token: token, Progress: &wire.Progress{Offset: 3, Done: []*wire.Span{{First: 4, End: 5}}}}},
	}))
	expect("leased", early, done, passed, owned, done, owned)

	// A member that is closing still runs.
	log.Must(command.New(consumers.LeaveGroup, &groupstate.Leave{Group: "leased", Instance: 1, Closing: new(true)}))
	log.Must(command.New(consumers.CommitOffsets, &wire.CommitOffsetsRequest{
		Member: &wire.MemberRef{Group: "leased", Instance: 1}, Sequence: 2,
		Queues: []*wire.QueueCommit{{Queue: queue, Token: token, Progress: &wire.Progress{Offset: 5}, Release: true}},
	}))
	expect("leased", early, done, passed, done, done, moving)

	for _, offset := range []int64{3, 6} {
		log.Must(command.New(consumers.SeekGroup, &groupstate.Seek{Group: "leased", TopicID: track.TopicID, Queues: []*groupstate.QueuePlace{{Offset: offset}}}))
	}
	unknown := consumers.Whereabouts{Stage: consumers.SoughtTwice}
	expect("leased", early, done, passed, unknown, unknown, consumers.Whereabouts{Stage: consumers.Skipped})

	stock, _ := table.Sharing("shared").Stock(catalog.Named("t"), track)
	admit := consumers.NewStep(groupstate.StepKind_Admit, track, stock.Placed)
	admit.First, admit.End, admit.Ranges = 1, 5, []int64{1, 2, 3, 5}
	ask := &groupstate.Ask{Holder: 1, Request: 1, Takes: []*groupstate.Take{{TopicID: track.TopicID, Count: 2}}}
	log.Must(command.New(consumers.ShareMessages, &groupstate.Share{Group: "shared", Term: 1, Steps: []*groupstate.Step{admit}, Asks: []*groupstate.Ask{ask}}))
	log.Must(command.New(consumers.ShareMessages, &groupstate.Share{Group: "shared", Term: 1, Settlements: []*wire.Settlement{
		{TopicID: track.TopicID, First: 3, End: 4, Token: 1<<40 + int64(len(log.Proposals)), Outcome: wire.Outcome_Finished},
	}}))
	owned.Attempts = 1
	expect("shared", early, owned, passed, done, waiting, waiting)
}
