package broker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// Config configures a broker. The zero value of a field means the default that its help text gives.
// The replicas of a group should differ only in Dir, Node and their addresses.
type Config struct {
	Dir     string `toml:"dir" help:"data directory (required)"`
	Cluster string `toml:"cluster" help:"name of the cluster (default perigee)"`
	Group   string `toml:"group" help:"name of this broker group (default a)"`
	Node    string `toml:"node" help:"name of this replica, unique in its group (default n1)"`
	Home    string `toml:"home" help:"the broker group that founds the cluster and decides changes to topics; the same on every broker (default a)"`

	Listen        string   `toml:"listen" help:"address to serve clients on (default 127.0.0.1:7871)"`
	Advertise     string   `toml:"advertise" help:"address that clients are told to use (default: that of listen)"`
	PeerListen    string   `toml:"peer_listen" help:"address to serve other brokers on (default 127.0.0.1:7872)"`
	PeerAdvertise string   `toml:"peer_advertise" help:"address that other brokers are told to use (default: this node's in peers, else that of peer_listen)"`
	Peers         []string `toml:"peers" help:"the founding replicas of the group as NODE=HOST:PORT, this one included (default: a group of one)"`
	Join          bool     `toml:"join" help:"with an empty data directory, wait to be added to a running group"`
	NameServers   []string `toml:"nameserver" help:"NameServers to register with (default 127.0.0.1:7870)"`

	Flush              string        `toml:"flush" help:"async acknowledges from a majority's page cache, sync from its disks; auto is sync in a group with one voter and async in a larger one (default auto)"`
	FlushInterval      time.Duration `toml:"flush_interval" help:"how often async mode flushes (default 500ms)"`
	MaxUnflushed       int64         `toml:"max_unflushed" unit:"bytes" help:"sends wait once this much is not yet flushed (default 512MiB)"`
	SegmentSize        int64         `toml:"segment_size" unit:"bytes" help:"size of a commit log file, at least 64KiB (default 1GiB)"`
	Retention          time.Duration `toml:"retention" unit:"retention" help:"how long messages are kept, or forever, for topics without a retention of their own (default 72h)"`
	RetentionBytes     int64         `toml:"retention_bytes" unit:"bytes" help:"the oldest messages are deleted, even unread, once all topics together are larger (default: no limit)"`
	DiskReserve        int64         `toml:"disk_reserve" unit:"bytes" help:"sends are refused while less than this is free (default: 5% of the disk, at most 1GiB)"`
	CheckpointInterval time.Duration `toml:"checkpoint_interval" help:"bounds how much of the log a restart replays (default 10s)"`

	Archive         string `toml:"archive" help:"s3://BUCKET/PREFIX to upload the archive to (default: it stays in a directory inside dir)"`
	ArchiveEndpoint string `toml:"archive_endpoint" help:"https://HOST[:PORT] or http://HOST[:PORT] of the store that has the bucket (default: AWS's)"`
	ArchiveRegion   string `toml:"archive_region" help:"region of the bucket (default: AWS_REGION, else AWS_DEFAULT_REGION, else the store is asked)"`
	// ArchiveAccessKey and ArchiveSecretKey stand in for the credentials of the environment, AWS's files or a role. They
	// are no settings, since those are printed.
	ArchiveAccessKey string `toml:"-"`
	ArchiveSecretKey string `toml:"-"`
	// OpenBucket stands in for S3. It is called once for each bucket, with archive_endpoint and the bucket's name.
	OpenBucket func(endpoint, name string) Bucket `toml:"-"`

	MaxBody          int           `toml:"max_body" unit:"bytes" help:"largest message body, at most 12MiB (default 4MiB)"`
	AutoCreateTopics bool          `toml:"auto_create_topics" help:"create a topic on its first send; read by the home group"`
	ReadCache        int64         `toml:"read_cache" unit:"bytes" help:"memory for decompressed and filtered batches, and for what is read from a bucket (default 64MiB)"`
	ProducerTimeout  time.Duration `toml:"producer_timeout" help:"how long an idle producer is remembered for de-duplication (default 1h)"`
	ConsumerLease    time.Duration `toml:"consumer_lease" help:"how long a member of a consumer group may be silent before its queues move, from 500ms to 2m (default 8s)"`

	MaxParked                int64         `toml:"max_parked" help:"most delayed messages and open transactions in the group, and most retries and dead letters (default 20000000)"`
	DeadLetterRetention      time.Duration `toml:"dead_letter_retention" unit:"retention" help:"how long a new dead letter or unsettled transaction is kept, or forever (default 336h)"`
	TransactionCheckAfter    time.Duration `toml:"transaction_check_after" help:"how long a transaction is open before a producer is asked about it (default 6s)"`
	TransactionCheckInterval time.Duration `toml:"transaction_check_interval" help:"how long until a producer is asked again (default 30s)"`
	TransactionChecks        int           `toml:"transaction_checks" help:"how often to ask before a transaction is left to the operator (default 15)"`

	ElectionTimeout   time.Duration `toml:"election_timeout" help:"how long followers wait for a leader that is silent but not dead (default 2s)"`
	FinalizeAfter     time.Duration `toml:"finalize_after" help:"after an upgrade, the feature version is raised unasked once every server has run this long (default 24h)"`
	HeartbeatInterval time.Duration `toml:"heartbeat_interval" help:"how often the broker reports to NameServers when nothing changes (default 30s)"`

	RocketMQListen     string `toml:"rocketmq_listen" help:"address to serve RocketMQ's clients on (default: off)"`
	RocketMQAdvertise  string `toml:"rocketmq_advertise" help:"address that RocketMQ's clients are told to use (default: that of rocketmq_listen)"`
	RocketMQGRPCListen string `toml:"rocketmq_grpc_listen" help:"address to serve RocketMQ 5's gRPC clients on, by convention port 8081 (default: off)"`

	// The fields without tags are the settings that every server has. docs/configuration.md describes them.
	TLSCert              string
	TLSKey               string
	TLSCA                string
	AuthFile             string
	AllowUnauthenticated bool
	AllowPlaintext       bool
	OtherNameServers     []string `toml:"other_nameservers" help:"NameServers of clusters that topics migrate to, which get the server secret without TLS and without showing that they have it"`

	MetricsListen string
	Pprof         bool

	MaxConnections   int
	IdleTimeout      time.Duration
	MaxBytesInFlight int64 `toml:"max_bytes_in_flight" unit:"bytes" help:"memory for one listener's requests and unsent replies, at least 32MiB (default 256MiB)"`
	MaxHeldPolls     int   `toml:"max_held_polls" help:"most long polls that wait at once; others are told to try again (default 8000)"`

	// Network dials, listens and looks names up. The default is the machine's own.
	Network rpc.Network `toml:"-"`
	// FS holds Dir. The default is the machine's. Certificates and the users file are always the machine's.
	FS vfs.FS `toml:"-"`
	// WallClock tells the date and time, and may jump. The default is the machine's. Timeouts do not go by it.
	WallClock func() time.Time `toml:"-"`
	// HighestFeatureVersion makes the broker take part in its group as an earlier release does, for a test of an
	// upgrade. The default is the highest that it understands.
	HighestFeatureVersion int `toml:"-"`
	// Logger defaults to slog's.
	Logger *slog.Logger `toml:"-"`
}

// Forever is the Retention or DeadLetterRetention that never ends.
const Forever = units.Forever

const minSegmentSize = 64 << 10

// withDefaults fills in the defaults that the broker's own packages do not have.
func (c Config) withDefaults() Config {
	c.Cluster, c.Group, c.Node, c.Home = cmp.Or(c.Cluster, "perigee"), cmp.Or(c.Group, "a"), cmp.Or(c.Node, "n1"), cmp.Or(c.Home, "a")
	c.Listen, c.PeerListen = cmp.Or(c.Listen, "127.0.0.1:7871"), cmp.Or(c.PeerListen, "127.0.0.1:7872")
	c.NameServers = nameServersOrDefault(c.NameServers)
	c.Flush = cmp.Or(c.Flush, "auto")
	c.Retention = cmp.Or(c.Retention, 72*time.Hour)
	c.MaxBody = cmp.Or(c.MaxBody, batch.DefaultMaxBody)
	c.ReadCache = cmp.Or(c.ReadCache, 64<<20)
	c.ConsumerLease = cmp.Or(c.ConsumerLease, 8*time.Second)
	c.FinalizeAfter = cmp.Or(c.FinalizeAfter, 24*time.Hour)
	c.ProducerTimeout = cmp.Or(c.ProducerTimeout, time.Hour)
	c.MaxHeldPolls = cmp.Or(c.MaxHeldPolls, 8000)
	c.MaxParked = cmp.Or(c.MaxParked, 20_000_000)
	c.DeadLetterRetention = cmp.Or(c.DeadLetterRetention, 14*24*time.Hour)
	c.TransactionCheckAfter = cmp.Or(c.TransactionCheckAfter, 6*time.Second)
	c.TransactionCheckInterval = cmp.Or(c.TransactionCheckInterval, 30*time.Second)
	c.TransactionChecks = cmp.Or(c.TransactionChecks, 15)
	c.HighestFeatureVersion = cmp.Or(c.HighestFeatureVersion, int(feature.Highest))
	if c.FS == nil {
		c.FS = vfs.OS{}
	}
	c.Logger = cmp.Or(c.Logger, slog.Default()).With("group", c.Group, "node", c.Node)
	return c
}

func (c *Config) limits() rpc.Limits {
	return rpc.Limits{Connections: c.MaxConnections, BytesInFlight: c.MaxBytesInFlight, IdleTimeout: c.IdleTimeout}
}

// rocketMQLimits are those of each of RocketMQ's listeners. Together they get one listener's share of the open files.
func (c *Config) rocketMQLimits() rpc.Limits {
	limits := c.limits()
	if c.RocketMQListen != "" && c.RocketMQGRPCListen != "" {
		resolved, _ := limits.Resolve(slog.New(slog.DiscardHandler)) // the native listener reports what this would
		limits.Connections = min(resolved.Connections, max(rpc.MaxConnections()/2, 1))
	}
	return limits
}

func nameServersOrDefault(addresses []string) []string {
	if len(addresses) == 0 {
		return []string{"127.0.0.1:7870"}
	}
	return slices.Clone(addresses)
}

// check returns every fault of a config that has its defaults.
func (c *Config) check() error {
	_, badArchive := c.archive()
	faults := []error{
		names.Cluster.Check(c.Cluster), names.BrokerGroup.Check(c.Group), names.Node.Check(c.Node), names.BrokerGroup.Check(c.Home),
		checkNameServers(c.NameServers), badArchive,
	}
	for _, address := range c.OtherNameServers {
		faults = append(faults, names.CheckAddress("other_nameservers", address))
	}
	require := func(ok bool, format string, args ...any) {
		if !ok {
			faults = append(faults, fmt.Errorf(format, args...))
		}
	}
	require(c.Dir != "", "dir is not set; name a data directory")
	require(c.Flush == "auto" || c.Flush == "async" || c.Flush == "sync", "flush is %q; use async or sync, or auto to go by the number of voters", c.Flush)
	require(c.MaxBody > 0 && c.MaxBody <= batch.HighestMaxBody, "max_body is %d; use from 1 to %d bytes", c.MaxBody, batch.HighestMaxBody)
	require(c.SegmentSize == 0 || c.SegmentSize >= minSegmentSize, "segment_size is %d; use %d bytes or more", c.SegmentSize, minSegmentSize)
	require(c.TransactionChecks > 0 && c.TransactionChecks <= 10_000, "transaction_checks is %d; use from 1 to 10000", c.TransactionChecks)
	require(c.TransactionCheckInterval <= 24*time.Hour, "transaction_check_interval is %v; use 24h at most", c.TransactionCheckInterval)
	require(c.ConsumerLease >= 500*time.Millisecond && c.ConsumerLease <= 2*time.Minute, "consumer_lease is %v; use from 500ms to 2m", c.ConsumerLease)
	require(c.MaxBytesInFlight == 0 || c.MaxBytesInFlight >= 2*rpc.MaxFrame, "max_bytes_in_flight is %d; use %d bytes or more", c.MaxBytesInFlight, 2*rpc.MaxFrame)
	require(c.HighestFeatureVersion > 0 && c.HighestFeatureVersion <= int(feature.Highest), "HighestFeatureVersion is %d; use from 1 to %d", c.HighestFeatureVersion, feature.Highest)
	require(!c.Join || len(c.Peers) == 0, "join and peers are both set; a replica either founds its group or joins it")
	for _, setting := range []struct {
		key   string
		value int64
	}{
		{"flush_interval", int64(c.FlushInterval)}, {"max_unflushed", c.MaxUnflushed}, {"retention", int64(c.Retention)},
		{"retention_bytes", c.RetentionBytes}, {"disk_reserve", c.DiskReserve}, {"checkpoint_interval", int64(c.CheckpointInterval)},
		{"read_cache", c.ReadCache}, {"producer_timeout", int64(c.ProducerTimeout)},
		{"max_parked", c.MaxParked}, {"dead_letter_retention", int64(c.DeadLetterRetention)},
		{"transaction_check_after", int64(c.TransactionCheckAfter)}, {"transaction_check_interval", int64(c.TransactionCheckInterval)},
		{"max_connections", int64(c.MaxConnections)}, {"max_held_polls", int64(c.MaxHeldPolls)}, {"idle_timeout", int64(c.IdleTimeout)},
		{"election_timeout", int64(c.ElectionTimeout)}, {"heartbeat_interval", int64(c.HeartbeatInterval)}, {"finalize_after", int64(c.FinalizeAfter)},
	} {
		require(setting.value >= 0, "%s is negative", setting.key)
	}
	return errors.Join(faults...)
}

func checkNameServers(addresses []string) error {
	for _, address := range addresses {
		if err := names.CheckAddress("nameserver", address); err != nil {
			return err
		}
	}
	return nil
}

func (c *Config) peers() ([]replication.Peer, error) {
	var peers []replication.Peer
	for _, text := range c.Peers {
		node, address, ok := strings.Cut(text, "=")
		if !ok {
			return nil, fmt.Errorf("peers has %q; write each as NODE=HOST:PORT", text)
		}
		if err := cmp.Or(names.Node.Check(node), names.CheckAddress("the address of "+node+" in peers", address)); err != nil {
			return nil, err
		}
		if slices.ContainsFunc(peers, func(p replication.Peer) bool { return p.Node == node || p.Address == address }) {
			return nil, fmt.Errorf("peers repeats the node or the address of %q", text)
		}
		peers = append(peers, replication.Peer{Node: node, Address: address})
	}
	if len(peers) > 0 && addressOf(peers, c.Node) == "" {
		return nil, fmt.Errorf("peers does not name this node, %s", c.Node)
	}
	return peers, nil
}

func addressOf(peers []replication.Peer, node string) string {
	if i := slices.IndexFunc(peers, func(p replication.Peer) bool { return p.Node == node }); i >= 0 {
		return peers[i].Address
	}
	return ""
}
