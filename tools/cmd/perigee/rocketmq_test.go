package main_test

import (
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func TestChangesWarnOfRocketMQProducers(t *testing.T) {
	t.Parallel()
	cluster := perigeetest.Start(t, perigeetest.Config{RocketMQ: true})
	cluster.CreateTopic(t, "orders", 1)
	warns := func(args ...string) bool {
		t.Helper()
		output, err := exec.CommandContext(t.Context(), filepath.Join(bin, "perigee"), append(args, "--nameserver", cluster.NameServer())...).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %v\n%s", args, err, output)
		}
		return strings.Contains(string(output), "as RocketMQ's do")
	}
	if warns("send", "orders", "native") || warns("topic", "expand", "orders", "--queues", "2") {
		t.Error("there is a warning, and only a native producer has sent")
	}

	conn, err := net.Dial("tcp", cluster.Leader("a").RocketMQAddr())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	fields := []remoting.Field{remoting.Text("topic", "orders"), remoting.Int("queueId", 0)}
	if _, err = conn.Write(remoting.AppendRequest(nil, remoting.JSON, remoting.SendMessage, 1, fields, nil)); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if err != nil {
		t.Fatal(err)
	}
	if !warns("topic", "expand", "orders", "--queues", "3", "--dry-run") || !warns("topic", "move", "orders") {
		t.Error("there is no warning")
	}
}
