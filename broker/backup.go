package broker

import (
	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/broker/internal/command"
)

func (b *Broker) registerBackup(server.Server, *command.Log) error { return nil }
