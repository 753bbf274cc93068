package monitoring

import (
	"context"
	"fmt"
	"net"
	"testing"

	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

// rocketMQ leaves two members with different filters connected, for as long as the rig runs.
func rocketMQ(t *testing.T, r *rig) {
	ask := func(code remoting.RequestCode, fields []remoting.Field, body []byte) {
		conn, err := new(net.Dialer).DialContext(r.ctx, "tcp", r.Leader("a").RocketMQAddr())
		fixture.Must(t, err)
		context.AfterFunc(r.ctx, func() { conn.Close() })
		_, err = conn.Write(remoting.AppendRequest(nil, remoting.JSON, code, 0, fields, body))
		fixture.Must(t, err)
	}
	for _, code := range []remoting.RequestCode{remoting.SendMessage, remoting.SendMessageV2, remoting.SendBatchMessage} {
		ask(code, nil, nil)
		r.leader().reaches(t, "perigee_rpc_duration_seconds method=rocketmq."+code.String(), 1)
	}
	for _, tag := range []string{"paid", "refunded"} {
		ask(remoting.HeartbeatRequest, nil, fmt.Appendf(nil,
			`{"clientID":%q,"consumerDataSet":[{"groupName":"divided","subscriptionDataSet":[{"topic":"orders","subString":%[1]q}]}]}`, tag))
	}
	r.leader().is(t, "perigee_group_filter_conflict group=divided topic=orders", 1)
}
