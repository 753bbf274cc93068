package broker

import (
	"github.com/perigeemq/perigee/broker/internal/rocketmq"
	"github.com/perigeemq/perigee/broker/internal/rocketmq/record"
)

// rocketMQConsumers builds the side of the adapter that serves consumers. It runs before s.leaderWork starts.
func (b *Broker) rocketMQConsumers(*services, record.Host) (rocketmq.Consumers, error) {
	return rocketmq.Consumers{}, nil
}
