package testbed

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/proto/rpc"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/storetest"
	"github.com/perigeemq/perigee/storelib/vfs"
	"github.com/perigeemq/perigee/tools/lab/internal/buckets"
	"github.com/perigeemq/perigee/tools/lab/internal/links"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// Bed is what clusters and their clients run on: Processes, or a simulation. It is safe for concurrent use.
//
// Every server and every App has a host of its own. All other clients are on links.Clients, and a rule that names
// links.Clients also covers the Apps.
type Bed interface {
	Network
	Can(Ability) bool
	// Port reserves addresses for a listener of a host, across the runs of its server.
	Port(host links.Host, role Role) (Port, error)
	// Disk returns the disk of that name, which is empty at first.
	Disk(name string) Disk
	// StartServer returns once the server listens, or has ended. A server that refuses to start is no error: its
	// Process has ended with a *Failure.
	StartServer(context.Context, Server) (Process, error)
	StartApp(App) (Process, error)
	// SetClock makes a host's wall clock jump to the true time plus ahead, also for its later runs.
	SetClock(host links.Host, ahead time.Duration) error
	// Bucket returns the one that all clusters of the bed share. It needs UseBuckets.
	Bucket() Bucket
	// Client returns the configuration of a client on links.Clients, less addresses and credentials.
	Client() perigee.Config
	// Probe is how the testbed calls a Port's Listen address. No rule applies to those calls.
	Probe() rpc.ClientConfig
	// Logged returns how often servers have logged a message.
	Logged(message string) (int, error)
	// Panics returns an error that names every server which has logged a panic, even one that it recovered from.
	Panics() error
}

// Bucket is a bucket for brokers' archives.
type Bucket struct {
	*buckets.Gate
	// These are a broker's settings of the same names. Open is nil for a real bucket.
	Archive, Endpoint, AccessKey, SecretKey string
	Open                                    func(endpoint, name string) broker.Bucket
}

// Flags make a broker use the bucket.
func (b Bucket) Flags() []string {
	return []string{"--archive=" + b.Archive, "--archive-endpoint=" + b.Endpoint}
}

// Network cuts and slows the links between hosts.
type Network interface {
	// Impose applies rules, to open connections too, until heal is called.
	Impose(rules ...links.Rule) (heal func())
}

// Ability is something that not every bed can do. A trial does without what its bed lacks.
type Ability int

const (
	// UseBuckets is Bed.Bucket.
	UseBuckets Ability = iota + 1
	// RunRelease is Server.Released.
	RunRelease
	// RunPrograms says that an App runs as its Program, so that it may be one without a Run.
	RunPrograms
)

// Role is the kind of a server.
type Role int

const (
	BrokerRole Role = iota + 1
	NameServerRole
)

// Port is where a server listens, and where others are told to call it. A NameServer's two are the same.
type Port struct{ Listen, Advertise string }

// Server describes one run of a server.
type Server struct {
	Host links.Host
	Role Role
	// Args are its settings, as on its command line.
	Args []string
	// Ports are those that Args name. It listens on the last one last.
	Ports []Port
	// Disk is the one whose Dir is in Args. A NameServer has none.
	Disk Disk
	// Released runs the last release, or else a present broker with that release's feature version as its highest.
	Released bool
	// Program, if set, is what a bed of processes runs instead of its own.
	Program string
}

// App describes one run of a client that can be killed. It has two forms that do the same, and a bed takes one.
type App struct {
	Host links.Host
	// Program lacks its Log.
	Program procs.Spec
	// Run gets what Bed.Client returns, but for Host. Its context ends on Terminate, and after a Kill has cut it off.
	// It calls stall before each thing that it records, which waits while the App is paused.
	Run func(ctx context.Context, client perigee.Config, stall func()) error
}

// Process is one run of a server or an App. Its methods may be called from any goroutine, and after it has ended.
type Process interface {
	// Kill is kill -9. Once it returns, the process neither sends nor stores anything.
	Kill()
	// Terminate is SIGTERM. It returns what Wait does, or an error that wraps ctx's.
	Terminate(context.Context) error
	// Quit is a Kill that first logs what the process is waiting for, if the bed can tell.
	Quit()
	Pause()
	Resume()
	Running() bool
	// Wait returns nil if the process ends well, and a *Failure if a server gives up in good order.
	Wait() error
}

// Failure is the end of a server that exits with 1, and says why.
type Failure struct{ Words string }

func (f *Failure) Error() string { return f.Words }

// Disk holds a data directory or a backup. Only FlipBit, SetFreeSpace, FailSyncs, Catch and FS are for a disk that
// is in use.
type Disk interface {
	// Dir is the data directory, as a broker on this disk is to be told.
	Dir() string
	// Wipe makes it a new disk.
	Wipe() error
	// CopyFrom makes it a new disk with a copy of another's data directory, as cp -r would.
	CopyFrom(Disk) error

	// These are as in package storetest.
	LosePower(seed int64) error
	FlipBit(seed int64) (file string, offset int64, err error)
	SetFreeSpace(size int64) error
	FailSyncs(fail bool) error
	Catch(ctx context.Context, at storetest.Operation, strike func()) (caught bool, err error)

	// FS is the way to its files behind the broker's back.
	FS() vfs.FS

	// These are as in package engine.
	Verify(context.Context) (engine.Report, error)
	Dump(func(h engine.Header, position int64, data []byte) error) error

	// Backup writes a backup to a new disk. Restore makes a new disk's data directory of the backup on another,
	// and sets the config's Dir.
	Backup(context.Context, broker.BackupConfig) (broker.BackupInfo, error)
	Restore(ctx context.Context, from Disk, config broker.RestoreConfig) (broker.Restored, error)
}
