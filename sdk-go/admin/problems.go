package admin

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
)

// Problem is something that an operator must put right. A group that takes no writes has a Refusal instead.
// A replica or a NameServer that is down, a follower that is catching up, a broker that waits to be added and
// one that knows it was removed are no Problem.
type Problem struct {
	// Group and Node name the broker. Node is empty for a whole group, and both are for the cluster.
	Group, Node string
	// Text says what is wrong and what to do.
	Text string
}

// String returns the text, after the name of the broker or group.
func (p Problem) String() string {
	switch {
	case p.Node != "":
		return fmt.Sprintf("broker %s/%s: %s", p.Group, p.Node, p.Text)
	case p.Group != "":
		return fmt.Sprintf("group %s: %s", p.Group, p.Text)
	}
	return p.Text
}

// secondLooks are the pauses before ClusterStatus looks again at what may be only a moment of an election, a start
// or a stop. Together they outlast a leader's pause between two attempts at a follower.
var secondLooks = []time.Duration{100 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond, time.Second}

// unheard is how long a leader may not have heard from a follower that it reaches.
const unheard = time.Second

// findings are the problems of one look at a cluster. The doubtful ones count only if every look has them.
type findings struct{ certain, doubtful []Problem }

func problemOf(group, node, format string, args ...any) Problem {
	return Problem{Group: group, Node: node, Text: fmt.Sprintf(format, args...)}
}

// sorted returns each problem once. Several NameServers may tell of the same.
func (f *findings) sorted() []Problem {
	all := slices.Concat(f.certain, f.doubtful)
	slices.SortFunc(all, func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Node, b.Node), cmp.Compare(a.Text, b.Text))
	})
	return slices.Compact(all)
}

// ofNameServers adds the brokers that NameServers refuse, and the NameServers that serve another cluster.
func (f *findings) ofNameServers(cluster *wire.Cluster, described []described) {
	for _, ns := range described {
		if ns.err != nil {
			continue
		}
		if other := ns.info.Cluster; ns.servesOtherThan(cluster.ID) {
			f.doubtful = append(f.doubtful, problemOf("", "",
				"The NameServers serve different clusters: the one at %s serves %q (id %08x), and this status is of %q (id %08x). "+
					"Give each cluster NameServers of its own, or stop the brokers of the one that was founded by mistake.",
				ns.address, other.Name, uint32(other.ID), cluster.Name, uint32(cluster.ID)))
			continue
		}
		for _, o := range ns.info.Outsiders {
			if o.Refused {
				f.certain = append(f.certain, problemOf(o.Group, o.Node, "It runs at %s, and a NameServer refuses it: %s", o.Address, o.Reason))
			}
		}
	}
}

// ofGroup adds what a group's replicas say is wrong, and where they contradict each other.
func (f *findings) ofGroup(group string, reports []report) {
	best := bestInformed(reports)
	if best == nil {
		return
	}
	doubt := func(node, format string, args ...any) {
		f.doubtful = append(f.doubtful, problemOf(group, node, format, args...))
	}
	for _, r := range reports {
		i := slices.IndexFunc(best.Members, func(m *wire.MemberStatus) bool { return m.Node == r.Node })
		if r.misled && i >= 0 {
			doubt(r.Node, "%v. Start it with an `advertise` address of its own, or remove it with `perigee cluster remove-replica %s %s`.", r.Err, group, r.Node)
		}
		s := r.status
		if s == nil {
			continue
		}
		for _, text := range s.Problems {
			f.certain = append(f.certain, Problem{group, r.Node, text})
		}
		if !r.Registered {
			doubt(r.Node, "It runs at %s, but no NameServer lists it, so clients cannot find it when it leads. "+
				"Give it the same `nameserver` as the others, and see its log.", r.Address)
		}
		switch {
		case s == best || !leads(best):
		case leads(s) && !related(s, best):
			doubt("", "It has two leaders, %s and %s, and what one of them acknowledges may be lost. %s was probably started by mistake, "+
				"since it has fewer replicas or the shorter log. Stop it, and keep its directory; to make it a replica, start it on an empty one with --join.",
				min(best.Node, s.Node), max(best.Node, s.Node), s.Node)
		case leads(s):
			doubt("", "It has two leaders, %s and %s, and what one of them acknowledges may be lost. "+
				"Stop the one that was started by mistake, and keep its directory.", min(best.Node, s.Node), max(best.Node, s.Node))
		case i < 0 && s.LastIndex > 0 && isMember(s, s.Node) && !isMember(s, best.Node):
			doubt("", "Its leader %s and broker %s do not count each other as members, and both have data. If %[1]s was started without --join, stop it. "+
				"If %[2]s was removed while it was down, stop that. Keep their directories until you are sure.", best.Node, s.Node)
		case i < 0 && s.LastIndex > 0 && isMember(s, s.Node):
			doubt(r.Node, "It has data and takes itself for a member of its group, but is no member. Stop it, or start it on an empty directory with --join and add it again.")
		case i >= 0 && s.Leader != best.Node && (best.Members[i].SilentMs < 0 || best.Members[i].SilentMs > unheard.Milliseconds()):
			doubt(r.Node, "It runs, but its leader cannot replicate to it at %s, so the group has one copy fewer. "+
				"Check its `peer_advertise`, the network and the certificates; the leader's log has the cause.", best.Members[i].PeerAddress)
		}
	}
}

// related reports whether two replicas count each other as members. Only then can their terms be compared.
func related(a, b *wire.BrokerStatus) bool { return isMember(a, b.Node) && isMember(b, a.Node) }

// outranks reports whether leader a is more likely than leader b to lead the real group.
func outranks(a, b *wire.BrokerStatus) bool {
	if related(a, b) {
		return a.Term > b.Term
	}
	return cmp.Or(cmp.Compare(len(a.Members), len(b.Members)), cmp.Compare(a.LastIndex, b.LastIndex)) > 0
}

// isMember goes by what one replica knows.
func isMember(s *wire.BrokerStatus, node string) bool {
	return slices.ContainsFunc(s.Members, func(m *wire.MemberStatus) bool { return m.Node == node })
}
