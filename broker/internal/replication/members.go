package replication

import (
	"fmt"
	"net"
	"strings"

	"github.com/hashicorp/raft"
)

// members is a group's membership. It is never changed in place.
type members []raft.Server

func (m members) find(node string) (raft.Server, bool) {
	for _, s := range m {
		if string(s.ID) == node {
			return s, true
		}
	}
	return raft.Server{}, false
}

func (m members) votes(node string) bool {
	s, ok := m.find(node)
	return ok && s.Suffrage == raft.Voter
}

func (m members) voters() []string {
	var nodes []string
	for _, s := range m {
		if s.Suffrage == raft.Voter {
			nodes = append(nodes, string(s.ID))
		}
	}
	return nodes
}

func (m members) nodes() []string {
	nodes := make([]string, len(m))
	for i, s := range m {
		nodes[i] = string(s.ID)
	}
	return nodes
}

func majorityOf(voters int) int { return voters/2 + 1 }

// founderMark starts an address that was recorded when the group was founded. Such an address gives
// way to the one in a replica's own Config.Peers, so that founders can move, or be reached through
// forwarders. An address given to AddReplica does not.
const founderMark = "founder@"

func foundingAddress(address string) raft.ServerAddress {
	return raft.ServerAddress(founderMark + address)
}

func splitAddress(a raft.ServerAddress) (address string, founder bool) {
	return strings.CutPrefix(string(a), founderMark)
}

func checkAddress(address string) error {
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" || len(address) > maxName || strings.Contains(address, "@") {
		return fmt.Errorf("the peer address %q is not a host:port of at most %d bytes", address, maxName)
	}
	return nil
}

func checkPeer(p Peer) error {
	if p.Node == "" || len(p.Node) > maxName {
		return fmt.Errorf("the node id %q must have 1 to %d bytes", p.Node, maxName)
	}
	return checkAddress(p.Address)
}
