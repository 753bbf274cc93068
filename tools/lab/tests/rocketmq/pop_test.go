package rocketmq

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"

	"github.com/perigeemq/perigee/internal/remoting"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func (r rawReader) pop(want remoting.Status, more rawFields) []*primitive.MessageExt {
	r.t.Helper()
	fields := rawFields{"queueId": "-1", "maxMsgNums": "32", "invisibleTime": "600000", "initMode": "0", "exp": "*"}
	if want == remoting.Success {
		fields["pollTime"] = "30000"
	}
	maps.Copy(fields, more)
	return primitive.DecodeMessage(r.ask(want, remoting.PopMessage, fields).Body)
}

func handleOf(m *primitive.MessageExt) rawFields {
	return rawFields{"extraInfo": m.GetProperty("POP_CK")}
}

func (r rawReader) hide(want remoting.Status, m *primitive.MessageExt, ms int) *remoting.Frame {
	r.t.Helper()
	return r.ask(want, remoting.ChangeInvisibleTime, rawFields{"extraInfo": m.GetProperty("POP_CK"), "invisibleTime": fmt.Sprint(ms)})
}

// beat is the heartbeat of a push consumer.
func (r rawReader) beat(client, tags string) {
	r.t.Helper()
	r.call(remoting.Success, remoting.HeartbeatRequest, nil, fmt.Appendf(nil, `{"clientID":%q,"consumerDataSet":[{"groupName":%q,`+
		`"consumeType":"CONSUME_PASSIVELY","subscriptionDataSet":[{"topic":%[2]q,"subString":%q}]}]}`, client, r.scene.name, tags))
}

func (s *scene) set(settings admin.GroupSettings) {
	s.Helper()
	fixture.Get(s.Operator.SetGroup(s.Ctx, s.name, admin.GroupChange{Set: settings}))(s.TB)
}

func TestPopAndToolsByFrames(t *testing.T) {
	t.Parallel()
	b := startBed(t, perigeetest.Config{Groups: 3})
	on := func(queues int, test func(*scene)) func(*testing.T) {
		return func(t *testing.T) { test(newScene(t, b, queues, "a")) }
	}
	sideBySide(t, map[string]func(*testing.T){
		"leases": on(1, popLeases), "ordered": on(1, popInOrder), "filters": on(1, popWithTwoFilters), "many failures": on(1, popUntilDead),
		"from last":               func(t *testing.T) { popFromLast(newScene(t, b, 2, "a", "b")) },
		"from last, partly young": func(t *testing.T) { popPartlyYoung(newScene(t, b, 2, "a", "b")) },
		"quota":                   on(1, popOverQuota), "assignments": on(5, assignToPull), "notices": on(1, noticesGoAtOnce), "reset with fences": on(1, resetAfterExpansion),
		"create on each": on(1, createOnEachGroup),
	})
}

func popLeases(s *scene) {
	r := s.rawReader()
	r.pop(remoting.PollingTimeout, nil)
	s.fill("m", 2)
	got := r.pop(remoting.Success, rawFields{"attemptId": "once"})
	if again := r.pop(remoting.Success, rawFields{"attemptId": "once"}); len(got) != 2 || len(again) != 2 {
		s.Fatalf("a pop gave %v, and its repeat %v", got, again)
	}
	r.pop(remoting.PollingTimeout, nil)

	// A client makes the next handle from the reply, and any connection may use it.
	reply, next := r.hide(remoting.Success, got[0], 700_000), strings.Fields(got[0].GetProperty("POP_CK"))
	next[1], next[2], next[3] = reply.Text("popTime"), reply.Text("invisibleTime"), reply.Text("reviveQid")
	for range 2 {
		s.rawReader().ask(remoting.Success, remoting.AckMessage, rawFields{"extraInfo": strings.Join(next, " ")})
	}
	r.hide(remoting.Success, got[1], 1)
	back := r.pop(remoting.Success, nil)
	if len(back) != 1 || string(back[0].Body) != "m-0001" || back[0].ReconsumeTimes != 1 {
		s.Fatalf("after its invisible time, a pop gave %v", back)
	}
	r.ask(remoting.NoMessage, remoting.AckMessage, handleOf(got[1]))
	r.ask(remoting.SystemError, remoting.AckMessage, rawFields{"extraInfo": "0 1 2"})
	r.hide(remoting.SystemError, back[0], -1)
	r.ask(remoting.Success, remoting.AckMessage, handleOf(back[0]))
	s.awaitCommits()

	r.pop(remoting.SystemError, rawFields{"queueId": "1"})
	r.pop(remoting.SystemError, rawFields{"invisibleTime": "9223372036854775807"})
	r.pop(remoting.SubscriptionParseFailed, rawFields{"expType": "SQL92", "exp": "a >"})
	r.pop(remoting.SystemError, rawFields{"order": "true"})
	r.ask(remoting.SystemError, remoting.GetConsumerListByGroup, nil)
}

func TestPopThroughLeaderKill(t *testing.T) {
	t.Parallel()
	cluster := startProcesses(t, nil)
	s := &scene{Site: cluster.Site, name: instance()}
	s.Create(s.name, 1)
	s.fill("m", 5)
	leader, _, err := cluster.AwaitLeader(fixture.Bounded(t), "a")
	fixture.Must(t, err)
	r := rawReader{dialRaw(t, leader.RocketMQAddress, nil), s}
	held := r.pop(remoting.Success, rawFields{"maxMsgNums": "4"})
	if len(held) != 4 {
		t.Fatalf("a pop gave %v", held)
	}
	r.ask(remoting.Success, remoting.AckMessage, handleOf(held[0]))
	leader.Kill()
	s.put(perigee.Message{Body: []byte("later")})
	leader, _, err = cluster.AwaitLeader(fixture.Bounded(t), "a")
	fixture.Must(t, err)

	// The new leader hides what is held, and takes the old one's handles.
	r = rawReader{dialRaw(t, leader.RocketMQAddress, nil), s}
	finish := func(want ...string) {
		t.Helper()
		var got []string
		for len(got) < len(want) {
			for _, m := range r.pop(remoting.Success, nil) {
				got = append(got, fmt.Sprintf("%s/%d", m.Body, m.ReconsumeTimes))
				r.ask(remoting.Success, remoting.AckMessage, handleOf(m))
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("the new leader gave %v, and should give %v", got, want)
		}
	}
	finish("m-0004/0", "later/0")
	r.ask(remoting.Success, remoting.AckMessage, handleOf(held[1]))
	r.hide(remoting.Success, held[2], 1)
	finish("m-0002/1")
	r.ask(remoting.Success, remoting.AckMessage, handleOf(held[3]))
	r.pop(remoting.PollingTimeout, nil)
	s.awaitCommits()
}

// A young queue is read whole, also if its broker group takes the start from one whose queue is old.
func popPartlyYoung(s *scene) {
	s.put(perigee.Message{Key: "k", Body: []byte("purged")})
	fixture.Get(s.Operator.Purge(s.Ctx, s.name, fixture.Get(s.Operator.PlanPurge(s.Ctx, s.name, time.Time{}))(s.TB).Scope))(s.TB)
	s.fill("m", 32)
	filled := time.Now()
	s.Until("the next millisecond", func() bool { return time.Since(filled) > 2*time.Millisecond })
	ranges := fixture.Get(s.Operator.DescribeTopic(s.Ctx, s.name))(s.TB).Ranges
	old, young := ranges[0], ranges[1]
	if old.Start == 0 {
		old, young = young, old
	}
	on := func(q admin.QueueRange) rawReader {
		return rawReader{dialRaw(s.TB, s.Leader(q.Group).RocketMQAddr(), nil), s}
	}
	on(old).pop(remoting.PollingTimeout, rawFields{"initMode": "1", "pollTime": "10"})
	if got := len(on(young).pop(remoting.Success, rawFields{"initMode": "1", "pollTime": "5000"})); got != int(young.End) {
		s.Errorf("%d of a young queue's %d messages were popped", got, young.End)
	}
}

// The second broker group takes its start from the first.
func popFromLast(s *scene) {
	s.fill("young", 32)
	popAll := func(group string) (count int) {
		for _, host := range []string{"a", "b"} {
			r := rawReader{dialRaw(s.TB, s.Leader(host).RocketMQAddr(), nil), s}
			count += len(r.pop(remoting.Success, rawFields{"consumerGroup": group, "initMode": "1"}))
		}
		return count
	}
	if got := popAll(s.name); got != 32 {
		s.Errorf("%d of a young topic's 32 messages were popped", got)
	}
	s.age()
	s.fill("old", 32)
	filled := time.Now()
	s.Until("the next millisecond", func() bool { return time.Since(filled) > 2*time.Millisecond })
	late := s.name + "-late"
	s.rawReader().pop(remoting.PollingTimeout, rawFields{"consumerGroup": late, "initMode": "1", "pollTime": "10"})
	s.fill("new", 32)
	if got := popAll(late); got != 32 {
		s.Errorf("%d messages were popped, and 32 were sent since the group began", got)
	}
}

func popInOrder(s *scene) {
	r, ordered := s.rawReader(), rawFields{"order": "true", "queueId": "0"}
	r.call(remoting.Success, remoting.CreateSubscriptionGroup, nil, fmt.Appendf(nil, `{"groupName":%q,"consumeMessageOrderly":true}`, s.name))
	s.put(perigee.Message{Key: "k", Body: []byte("first")}, perigee.Message{Key: "k", Body: []byte("second")})
	for i, want := range []string{"first", "first", "second"} {
		got := r.pop(remoting.Success, ordered)
		if len(got) != 1 || string(got[0].Body) != want {
			s.Fatalf("pop %d gave %v", i, got)
		}
		if r.pop(remoting.PollingTimeout, ordered); i == 0 {
			r.hide(remoting.Success, got[0], 1)
		} else {
			r.ask(remoting.Success, remoting.AckMessage, handleOf(got[0]))
		}
	}
}

func popWithTwoFilters(s *scene) {
	s.set(admin.GroupSettings{Shared: new(true)})
	red, white := s.rawReader(), s.rawReader()
	red.beat("red", "red")
	red.pop(remoting.SystemError, rawFields{"exp": "red", "order": "true"}) // it is a member now, and has never received
	white.beat("white", "white")
	white.pop(remoting.SystemError, rawFields{"exp": "white"})

	red.ask(remoting.Success, remoting.UnregisterClient, rawFields{"clientID": "red"})
	white.beat("white", "white")
	s.put(perigee.Message{Tag: "white"})
	white.pop(remoting.Success, rawFields{"exp": "white"})

	// One that holds a lease keeps the filter too, though it is no member.
	white.ask(remoting.Success, remoting.UnregisterClient, rawFields{"clientID": "white"})
	red.beat("red", "red")
	red.pop(remoting.SystemError, rawFields{"exp": "red"})
}

// The Java client drops a message that fails after 16 retries, so it must never be shown that many.
func popUntilDead(s *scene) {
	s.set(admin.GroupSettings{Shared: new(true)})
	r := s.rawReader()
	r.beat("c", "*")
	s.fill("m", 1)
	for attempt := range int32(17) {
		m := r.pop(remoting.Success, nil)[0]
		if m.ReconsumeTimes != min(attempt, 15) {
			s.Fatalf("after %d failures it shows %d", attempt, m.ReconsumeTimes)
		}
		r.hide(remoting.Success, m, 1)
	}
	s.awaitDeadLetters(1)
}

// A busy machine only adds to the wait.
func popOverQuota(s *scene) {
	const rate, size, count = 16 << 10, 4 << 10, 8
	for range count {
		body := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(body)
		s.put(perigee.Message{Body: body})
	}
	fixture.Get(s.Operator.SetQuota(s.Ctx, admin.QuotaTarget{Topic: s.name}, admin.QuotaChange{ConsumeRate: new(int64(rate))}))(s.TB)
	r, began := s.rawReader(), time.Now()
	for got := 0; got < count; {
		got += len(r.pop(remoting.Success, nil))
	}
	if took := time.Since(began); took < time.Second*(count-4)*size/rate {
		s.Errorf("%d bytes took only %v", count*size, took)
	}
}

func assignToPull(s *scene) {
	r := s.rawReader()
	r.beat("one", "*")
	s.rawReader().beat("two", "*")
	for _, c := range []struct {
		client, strategy string
		want             []int64
	}{{"one", "AVG", []int64{0, 1, 2}}, {"two", "AVG", []int64{3, 4}}, {"two", "AVG_BY_CIRCLE", []int64{1, 3}}} {
		var reply struct {
			Assignments []struct {
				Queue remoting.Queue `json:"messageQueue"`
			} `json:"messageQueueAssignments"`
		}
		s.Must(json.Unmarshal(r.call(remoting.Success, remoting.QueryAssignment, nil,
			fmt.Appendf(nil, `{"topic":%q,"consumerGroup":%[1]q,"clientId":%q,"strategyName":%q}`, s.name, c.client, c.strategy)).Body, &reply))
		var got []int64
		for _, a := range reply.Assignments {
			got = append(got, a.Queue.Number)
		}
		if !slices.Equal(got, c.want) {
			s.Errorf("by %s, %s gets %v", c.strategy, c.client, got)
		}
	}
}

// Notices that waited for the broker's tick would all be a second apart. A busy machine only makes it take more members
// until two are closer.
func noticesGoAtOnce(s *scene) {
	first, members := s.rawReader(), 0
	first.beat("first", "*")
	var last time.Time
	s.Until("two members to be announced within one tick", func() bool {
		members++
		s.rawReader().beat(fmt.Sprint("member-", members), "*")
		if f := first.read(); remoting.RequestCode(f.Code) != remoting.NotifyConsumerIDsChanged {
			s.Fatalf("the broker sent code %d, and no notice", f.Code)
		}
		before := last
		last = time.Now()
		return members > 2 && last.Sub(before) < 300*time.Millisecond // the first may be of its own joining
	})
}

// This is updateTopic for a cluster, in which each request but the first is an expansion.
func createOnEachGroup(s *scene) {
	topic, hosts := s.name+"-new", []string{"c", "a", "b"}
	for _, host := range hosts {
		dialRaw(s.TB, s.Leader(host).RocketMQAddr(), nil).call(remoting.Success, remoting.CreateTopic, rawFields{"topic": topic, "writeQueueNums": "8"}, nil)
	}
	s.Until("every broker group to have its queues", func() bool {
		made := s.Topic(topic)
		return len(made.Hosts()) == len(hosts) && len(made.Queues) == 8*len(hosts)
	})
}

func resetAfterExpansion(s *scene) {
	r := s.rawReader()
	r.commit(remoting.Success, 0)
	s.fill("old", 5)
	s.Expand(s.name, 2, "b")
	s.fill("new", 40)
	reply := r.ask(remoting.Success, remoting.InvokeBrokerToResetOffset, rawFields{"group": s.name, "timestamp": "-1", "isForce": "true", "queueId": "-1"})
	if !strings.Contains(string(reply.Body), `"brokerName":"a"`) || strings.Contains(string(reply.Body), `"brokerName":"b"`) {
		s.Errorf("broker group a answers %s", reply.Body)
	}
	s.awaitCommits()
	r.ask(remoting.Success, remoting.InvokeBrokerToResetOffset, rawFields{"group": s.name, "timestamp": "0", "offset": "2"})
	if q := s.group().Queues[0]; q.Offset != 2 {
		s.Errorf("the group is at %+v", q)
	}
}
