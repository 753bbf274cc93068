package registrar

import (
	"context"
	"net"
	"slices"
	"time"
)

const (
	// resolveInterval is the longest time between look-ups of a name.
	resolveInterval = 5 * time.Second
	// maxAddresses is how many NameServers one name may stand for.
	maxAddresses = 32
)

// follow keeps a reporter running for each address of name, until ctx ends.
func (r *Registrar) follow(ctx context.Context, name string) {
	reporters := make(map[string]context.CancelFunc)
	failing := false
	for {
		wait := min(resolveInterval, r.config.Interval)
		addresses, err := r.resolve(ctx, name)
		if err == nil {
			r.reconcile(ctx, reporters, addresses)
		} else {
			// The addresses found earlier stay in use: a resolver that is down says nothing of them.
			if !failing && ctx.Err() == nil {
				r.config.Logger.Warn("cannot resolve a NameServer; still trying", "nameserver", name, "error", err)
			}
			wait = min(wait, maxBackoff)
		}
		failing = err != nil
		if !sleep(ctx, wait) {
			return
		}
	}
}

func (r *Registrar) reconcile(ctx context.Context, reporters map[string]context.CancelFunc, addresses []string) {
	for address, stop := range reporters {
		if !slices.Contains(addresses, address) {
			stop()
			delete(reporters, address)
		}
	}
	for _, address := range addresses {
		if reporters[address] == nil {
			ctx, stop := context.WithCancel(ctx)
			reporters[address] = stop
			p := &reporter{Registrar: r, address: address, logger: r.config.Logger.With("nameserver", address)}
			r.running.Go(func() { p.run(ctx) })
		}
	}
}

func (r *Registrar) resolve(ctx context.Context, name string) ([]string, error) {
	host, port, err := net.SplitHostPort(name)
	if err != nil {
		return nil, err
	}
	if host == "" {
		return []string{name}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	hosts, err := r.config.lookupHost(ctx, host)
	if err != nil {
		return nil, err
	}
	var addresses []string
	for _, host := range slices.Sorted(slices.Values(hosts))[:min(len(hosts), maxAddresses)] {
		addresses = append(addresses, net.JoinHostPort(host, port))
	}
	return addresses, nil
}
