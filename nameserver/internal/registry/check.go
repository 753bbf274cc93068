package registry

import (
	"cmp"
	"net"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// MaxBrokers is how many brokers may be registered.
	MaxBrokers = 4096
	// MaxNameServers is how many NameServers a broker may name, and a route lists.
	MaxNameServers = 32
	// MaxRouteTopics is how many topics one request may name.
	MaxRouteTopics = 10_000
	// maxAddress holds the longest DNS name and a port.
	maxAddress = 260
)

func checkBroker(group, node string, instance int64) error {
	if instance == 0 {
		return errcode.New(errcode.InvalidArgument, "the broker's instance is zero")
	}
	return cmp.Or(names.BrokerGroup.Check(group), names.Node.Check(node))
}

func checkHeartbeat(req *wire.HeartbeatRequest) error {
	err := checkBroker(req.Group, req.Node, req.Instance)
	if err == nil && req.Info != nil {
		err = checkInfo(req.Info)
	}
	if err == nil && req.Catalog != nil {
		err = checkCatalog(req.Catalog)
	}
	return err
}

func checkInfo(info *wire.BrokerInfo) error {
	if len(info.NameServers) > MaxNameServers {
		return errcode.New(errcode.LimitReached, "the broker names %d NameServers; the limit is %d", len(info.NameServers), MaxNameServers)
	}
	err := cmp.Or(names.Cluster.Check(info.Cluster), checkAddress(info.Address))
	if info.Home != "" {
		err = cmp.Or(err, names.BrokerGroup.Check(info.Home))
	}
	if info.PeerAddress != "" {
		err = cmp.Or(err, checkAddress(info.PeerAddress))
	}
	if info.RocketmqAddress != "" {
		err = cmp.Or(err, checkAddress(info.RocketmqAddress))
	}
	for _, address := range info.NameServers {
		err = cmp.Or(err, checkAddress(address))
	}
	return err
}

func checkAddress(address string) error {
	_, port, err := net.SplitHostPort(address)
	unprintable := strings.ContainsFunc(address, func(r rune) bool { return r <= ' ' || r > '~' })
	if err != nil || port == "" || unprintable || len(address) > maxAddress {
		return errcode.New(errcode.InvalidArgument, "the address %.80q is not HOST:PORT", address)
	}
	return nil
}

// checkCatalog checks the names of broker groups. The catalog checks the rest itself.
func checkCatalog(delta *wire.CatalogDelta) error {
	if err := names.BrokerGroup.Check(delta.Home); err != nil {
		return err
	}
	for _, topic := range delta.Topics {
		if topic.Layout == nil {
			continue
		}
		for _, slot := range topic.Layout.Slots {
			if err := names.BrokerGroup.Check(slot.Group); err != nil {
				return err
			}
		}
	}
	return nil
}
