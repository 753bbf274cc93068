package report

import (
	"slices"
	"testing"
)

func TestTheSameClientIsJudgedOnBothServers(t *testing.T) {
	ours, theirs := series(Callers, 1, perigeeRemoting, 120), series(Callers, 1, rocketMQSolo, 100)
	ours.Runs[0].ServerCPUSeconds, theirs.Runs[0].ServerCPUSeconds = 0.3, 1
	in := &Invocation{Series: []*Series{ours, theirs, series(Callers, 1, rocketMQ, 900)}}
	want := []Verdict{
		{Work: "256 waiting callers, 128 B (perigee-remoting)", Against: rocketMQSolo, Replicas: 1, Measured: "1.20×", Bound: "≥ 1.5×", Invocations: 1},
		{Work: "256 waiting callers, 128 B: server CPU (perigee-remoting)", Against: rocketMQSolo, Replicas: 1, Measured: "0.250×", Bound: "≤ 0.667×", Met: true, MetIn: 1, Invocations: 1},
	}
	if got := (Results{Invocations: []*Invocation{in}}).Verdicts(); !slices.Equal(got, want) {
		t.Fatalf("got %+v", got)
	}
}
