package nameserver

// rocketMQEdge is the listener for RocketMQ's clients. Its zero value is one that is off.
type rocketMQEdge struct{}

func (e *rocketMQEdge) close() error { return nil }

func (s *Server) serveRocketMQ(*Config, *service) error { return nil }
