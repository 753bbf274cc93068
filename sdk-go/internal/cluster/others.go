package cluster

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/rpc"
)

// maxLogins bounds the other clusters that a client has been given credentials for.
const maxLogins = 256

const (
	adviceUnproven = "it is of another cluster, and has neither a certificate from the CA file nor shown that it knows the secret; " +
		"give that cluster the same user and secret, and if it has them, name its NameServers in OtherNameServers or PERIGEE_OTHER_NAMESERVERS"
	adviceUnnamed = "it is of another cluster, whose NameServers the configuration does not name"
)

// login is how one cluster is called. A cluster that is given credentials can pass them on, so they also go to
// every address that it hands out.
type login struct {
	rpc.ClientConfig
	// entered is set for credentials that are not the client's own. others.mu guards it.
	entered *entered
}

type entered struct{ user, secret string }

// others decides which credentials another cluster gets. Any admin of a cluster can make a topic's link name any
// address, so a link alone earns none. A cluster shares it with its relatives.
type others struct {
	own, unnamed *login
	namedOnly    bool
	// home is the NameServers of the client's own cluster.
	home []string

	mu sync.RWMutex
	// named has the NameServers that the application has named, and byList the logins that it has given.
	named  map[string]*login
	byList map[string]*login
}

func newOthers(config *Config, own *credentials) (*others, error) {
	client := own.clientConfig()
	client.Dial = config.Dial
	o := &others{
		own: &login{ClientConfig: client}, unnamed: &login{ClientConfig: client}, namedOnly: config.NamedOnly,
		home:  slices.Clone(config.NameServers),
		named: make(map[string]*login), byList: make(map[string]*login),
	}
	if o.unnamed.Wary, o.unnamed.Advice = true, adviceUnproven; o.namedOnly {
		o.unnamed.Credentials, o.unnamed.Advice = nil, adviceUnnamed
	} else if own.user == "" {
		o.unnamed = o.own
	}
	listed := names.Split(config.OtherNameServers...)
	if len(listed) == 0 {
		listed = names.Split(config.getenv("PERIGEE_OTHER_NAMESERVERS"))
	}
	for _, address := range listed {
		if err := checkAddress(address); err != nil {
			return nil, err
		}
	}
	o.name(listed)
	return o, nil
}

// name gives the client's own credentials to those of the addresses that have none.
func (o *others) name(addresses []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, address := range addresses {
		if o.named[address] == nil {
			o.named[address] = o.own
		}
	}
}

// loginFor returns how to call the cluster at some NameServers, and which of them to ask. One that is named
// does not vouch for the rest of the list.
func (o *others) loginFor(addresses []string) (*login, []string) {
	o.mu.RLock()
	defer o.mu.RUnlock()
	for _, address := range addresses {
		if l := o.named[address]; l != nil {
			return l, slices.DeleteFunc(slices.Clone(addresses), func(a string) bool { return o.named[a] != l })
		}
	}
	// A link back to the client's own cluster begins with an address that the application gave. The others come from that
	// cluster's brokers, and may mean other hosts here.
	if len(addresses) > 0 && slices.Contains(o.home, addresses[0]) && o.unnamed != o.own {
		return o.own, addresses[:1]
	}
	return o.unnamed, addresses
}

func (o *others) newLogin(user string, secret Secret) *login {
	l := &login{ClientConfig: rpc.ClientConfig{Dial: o.own.Dial, TLS: o.own.TLS}, entered: &entered{user, string(secret)}}
	l.Credentials = func() (string, string) {
		o.mu.RLock()
		defer o.mu.RUnlock()
		return l.entered.user, l.entered.secret
	}
	return l
}

// enter keeps a login. Only one for the very same addresses is changed in place, since the clusters that were
// opened with it go on asking those.
func (o *others) enter(addresses []string, l *login) error {
	list := strings.Join(slices.Compact(slices.Sorted(slices.Values(addresses))), ",")
	o.mu.Lock()
	defer o.mu.Unlock()
	if earlier := o.byList[list]; earlier != nil {
		earlier.entered, l = l.entered, earlier
	} else if len(o.byList) == maxLogins {
		return errcode.New(errcode.LimitReached, "credentials have been given for %d other clusters, which is the limit until a restart", maxLogins)
	}
	o.byList[list] = l
	for _, address := range addresses {
		o.named[address] = l
	}
	return nil
}

// LogInTo has the cluster at some NameServers called as another user, if it accepts that one.
func (c *Cluster) LogInTo(ctx context.Context, nameServers []string, user string, secret Secret) error {
	if user == "" || secret == "" {
		return errcode.New(errcode.InvalidArgument, "give both a user and its secret")
	}
	for _, err := range []error{checkText("the user's name", user, maxUser), checkText("the secret", string(secret), maxSecret)} {
		if err != nil {
			return errcode.Wrap(errcode.InvalidArgument, err)
		}
	}
	l := c.others.newLogin(user, secret)
	trial, err := connectAs(ctx, nameServers, c.identity, l, c.Logger)
	if err != nil {
		return err
	}
	trial.Close()
	return c.others.enter(nameServers, l)
}

// ConnectTo is Connect for another cluster. The application chose the addresses, so they count as named from now
// on, unless the config has NamedOnly. Each cluster is closed by itself.
func (c *Cluster) ConnectTo(ctx context.Context, nameServers []string) (*Cluster, error) {
	if err := checkAddresses(nameServers); err != nil {
		return nil, err
	}
	if !c.others.namedOnly {
		c.others.name(nameServers)
	}
	l, nameServers := c.others.loginFor(nameServers)
	return connectAs(ctx, nameServers, c.identity, l, c.Logger)
}
