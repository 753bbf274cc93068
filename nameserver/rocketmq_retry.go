package nameserver

import (
	"strings"

	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/wire"
)

// groupTopicQueues returns the queues of a consumer group's retry or dead-letter topic, or nil if it has none.
// Retries wait on whichever broker group has the message's queue. Dead letters cannot be read as a topic, and
// without a route a consumer of them fails to start, instead of waiting for ever.
func groupTopicQueues(cluster *wire.Cluster, topic string) []queueData {
	if !strings.HasPrefix(topic, remoting.RetryPrefix) {
		return nil
	}
	return onEachGroup(cluster, 1)
}
