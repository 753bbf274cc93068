package replication

import (
	"log/slog"
	"net"
	"time"

	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/storelib/engine"
)

// Config describes one replica. The zero value of each duration and limit means its default.
type Config struct {
	// Dir is the data directory.
	Dir string
	// Store configures the engine. Its Identity names the cluster and group; peers that name
	// others are refused. Mend is set by Start.
	Store engine.Options
	// Node is this replica's id, unique in its group and never changed.
	Node string
	// ClientAddress is where clients reach this broker. Peers learn it, so that a follower can name
	// the leader's.
	ClientAddress string
	// Listener accepts peers. Start takes it over, and closes it even if it fails.
	Listener net.Listener
	// PeerAddress is where peers reach Listener. Default: the listener's own address.
	PeerAddress string
	// Peers are the founding voters, this node included. Empty means a group of one.
	Peers []Peer
	// Join makes a node with no data wait to be added instead of founding a group.
	Join bool
	// AlsoServe registers further services on Listener.
	AlsoServe func(server.Server) error
	// ElectionTimeout is the silence after which a follower asks whether its leader is dead.
	// Default 300 ms.
	ElectionTimeout time.Duration
	// CheckpointInterval bounds how much of the log a restart replays. Default 10 s.
	CheckpointInterval time.Duration
	// Logger defaults to one that discards.
	Logger *slog.Logger
}

// Peer names a replica and its peer address.
type Peer struct{ Node, Address string }
