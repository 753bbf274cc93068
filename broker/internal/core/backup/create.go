package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/gen/backupwire"
	stub "github.com/perigeemq/perigee/broker/internal/gen/backupwire/backup"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	maxAttempts = 4
	retryPause  = 50 * time.Millisecond
)

// Copy is one backup that is to be made.
type Copy struct {
	Cluster Cluster
	// Group may be empty if the cluster has only one.
	Group string
	// Rate is in bytes a second; zero is no limit.
	Rate int64
	// Progress, if set, is told how many of the log's entries have been copied.
	Progress func(done, total int64)
	// ArchiveProgress, if set, is then told how many of the archive's bytes have been.
	ArchiveProgress func(done, total int64)
	// BeganAgain, if set, is told when the copy starts over from a later moment.
	BeganAgain func()

	stub   stub.Client
	target locate.Target
	leader locate.Leader
	reader int64
}

// To writes the backup to a new file, which gets its name only once it is whole and on disk.
func (c *Copy) To(ctx context.Context, path string) (m *Manifest, size int64, err error) {
	if _, err := os.Lstat(path); err == nil {
		return nil, 0, errExists(path)
	}
	if err := c.findGroup(ctx); err != nil {
		return nil, 0, err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".partial-*")
	if err != nil {
		return nil, 0, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	for attempt := 1; ; attempt++ {
		if m, size, err = c.copy(ctx, file); err == nil {
			return m, size, publish(file, path)
		}
		if !errors.Is(err, replication.ErrOvertaken) {
			return nil, 0, err
		}
		if attempt == maxAttempts {
			return nil, 0, fmt.Errorf("retention deleted part of the log or the archive before it was copied, %d times over; "+
				"it waits for a backup only while the leader's disk has room", maxAttempts)
		}
		if c.BeganAgain != nil {
			c.BeganAgain()
		}
		if _, err := file.Seek(0, io.SeekStart); err != nil {
			return nil, 0, err
		}
		if err := file.Truncate(0); err != nil {
			return nil, 0, err
		}
	}
}

func errExists(path string) error {
	return fmt.Errorf("%s: %w; a backup never replaces one", path, fs.ErrExist)
}

func publish(file *os.File, path string) error {
	if err := errors.Join(file.Sync(), file.Close()); err != nil {
		return err
	}
	// Unlike a rename, a link cannot replace a file that has appeared meanwhile. Not every file system has links.
	if os.Link(file.Name(), path) != nil {
		if _, err := os.Lstat(path); err == nil {
			return errExists(path)
		}
		if err := os.Rename(file.Name(), path); err != nil {
			return err
		}
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (c *Copy) findGroup(ctx context.Context) error {
	routes, err := c.Cluster.routes(ctx, &wire.RouteRequest{})
	if err != nil {
		return err
	}
	var groups []string
	for _, route := range routes {
		for _, group := range route.Cluster.Groups {
			groups = append(groups, group.Name)
		}
	}
	slices.Sort(groups)
	switch groups = slices.Compact(groups); {
	case len(groups) == 0:
		return errcode.New(errcode.NoBroker, "no broker is registered with the NameServers")
	case c.Group == "" && len(groups) == 1:
		c.Group = groups[0]
	case c.Group == "":
		return errcode.New(errcode.InvalidArgument, "a backup is of one broker group; name one of %s", strings.Join(groups, ", "))
	case !slices.Contains(groups, c.Group):
		return errcode.New(errcode.NoBroker, "broker group %.64q is not registered; there are: %s", c.Group, strings.Join(groups, ", "))
	}
	c.stub, c.reader = stub.MustNewClient("backup", c.Cluster.Pool.Options()...), chance.ID()
	c.target = locate.Target{
		Routes: locate.NewRoutes(c.Cluster.Pool), Cluster: locate.Cluster{ID: routes[0].Cluster.ID, NameServers: c.Cluster.NameServers},
		// Half, so that there is time to try another replica after one that hangs.
		Group: locate.Named(c.Group), Timeout: c.Cluster.Patience / 2,
	}
	return nil
}

func (c *Copy) copy(ctx context.Context, to io.Writer) (_ *Manifest, _ int64, err error) {
	m, err := call(ctx, c, c.stub.BeginBackup, &backupwire.BeginBackupRequest{
		ClusterID: c.target.Cluster.ID, Group: c.Group, Reader: c.reader, HighestFeatureVersion: int32(feature.Highest),
	})
	if err == nil {
		err = checkManifest(m)
	}
	if err != nil {
		return nil, 0, err
	}
	defer func() {
		// Without objects, the last entries have ended the hold.
		if (err != nil || m.GetObjects() > 0) && !errors.Is(err, replication.ErrOvertaken) {
			c.endHold(ctx, m)
		}
	}()
	w := newWriter(to, m)
	for offset := int64(0); offset < m.BaseSize && w.err == nil; {
		piece, err := c.read(ctx, c.stub.ReadBackupBase, &backupwire.ReadBackupRequest{Manifest: m, Start: offset})
		if err != nil {
			return nil, 0, err
		}
		w.block(blockBase, piece)
		offset += int64(len(piece))
	}
	for last := m.BaseIndex; last < m.LastIndex && w.err == nil; {
		entries, err := c.read(ctx, c.stub.ReadBackupLog, &backupwire.ReadBackupRequest{Manifest: m, Start: last + 1})
		if err != nil {
			return nil, 0, err
		}
		records, err := replication.ExportedRecords(entries, replication.Index(last+1))
		if err != nil {
			return nil, 0, fmt.Errorf("the entries after %d arrived damaged: %w", last, err)
		}
		w.block(blockEntries, entries)
		if last += int64(len(records)); c.Progress != nil {
			c.Progress(last-m.BaseIndex, m.LastIndex-m.BaseIndex)
		}
	}
	if err := c.copyObjects(ctx, m, w); err != nil {
		return nil, 0, err
	}
	err = w.end()
	return m, w.size, err
}

// read gets one piece, and takes as long over it as the rate asks.
func (c *Copy) read(ctx context.Context, method rpc.Method[*backupwire.ReadBackupRequest, *backupwire.BackupPiece], request *backupwire.ReadBackupRequest) ([]byte, error) {
	began := time.Now()
	request.Reader = c.reader
	piece, err := call(ctx, c, method, request)
	switch {
	case err != nil:
		return nil, err
	case piece.Overtaken:
		return nil, replication.ErrOvertaken
	case piece.Lost != nil:
		return nil, errcode.New(errcode.Damaged, "no whole backup can be made: %s; `perigee cluster status` says what to do", *piece.Lost)
	case len(piece.Data) == 0:
		return nil, errors.New("the broker sent an empty piece")
	case c.Rate > 0:
		err = sleep.For(ctx, time.Duration(len(piece.Data))*time.Second/time.Duration(c.Rate)-time.Since(began))
	}
	return piece.Data, err
}

// call follows the leader through a failover. Every call of the service may be repeated.
func call[Request, Response any](ctx context.Context, c *Copy, method rpc.Method[Request, Response], request Request) (Response, error) {
	var cause error
	for began := time.Now(); ; {
		response, err := locate.Call(ctx, &c.leader, c.target, method, request)
		if code := errcode.Of(err); err == nil || !code.Retriable() && !code.Uncertain() {
			return response, err
		}
		// The replicas are tried in turn, and what the leader has said explains more.
		if cause == nil || !errors.Is(err, errcode.NotLeader) {
			cause = err
		}
		if time.Since(began) > c.Cluster.Patience {
			return response, fmt.Errorf("broker group %s has not served the backup for %v: %w", c.Group, c.Cluster.Patience, cause)
		}
		if err := sleep.For(ctx, retryPause); err != nil {
			return response, err
		}
	}
}
