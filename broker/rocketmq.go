package broker

// rocketMQEdge is the listener for RocketMQ's clients. Its zero value is one that is off.
type rocketMQEdge struct{}

// advertised may be called at any time, from any goroutine.
func (e *rocketMQEdge) advertised() string { return "" }

func (e *rocketMQEdge) close() error { return nil }

func (b *Broker) serveRocketMQ(*services) error { return nil }
