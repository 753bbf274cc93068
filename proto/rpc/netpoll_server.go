//go:build unix

package rpc

import (
	"net"

	"github.com/perigeemq/perigee/proto/gate"
)

func startPolling() error { return gate.Start() }

func pollAccepted(socket *net.TCPConn) (polledSocket, error) { return gate.Open(socket) }
