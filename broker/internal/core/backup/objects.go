package backup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/gen/backupwire"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/storelib/engine"
)

// This file has both ends of the copying of the archive. It follows that of the log, so that a large archive
// does not keep the log from being trimmed.

// maxListed is how many objects one call lists.
const maxListed = 1024

// ListBackupObjects implements the RPC. Later entries list only objects with higher ids, so what is left of the
// manifest's can be told by its ids alone, and a caller that counts notices any that was dropped.
func (s *Service) ListBackupObjects(_ context.Context, req *backupwire.ReadBackupRequest) (*backupwire.BackupObjects, error) {
	var after engine.ObjectID
	err := s.checkRead(req)
	if err == nil && req.ObjectID != nil {
		after, err = parseObjectID(req)
	}
	if err == nil {
		err = s.Log.HoldObjects(req.Reader)
	}
	if err != nil {
		return nil, err
	}
	list, extent := new(backupwire.BackupObjects), extentOf(req.Manifest)
	for _, o := range s.Reader.Topics.Store().Objects() {
		if o.ID.Compare(after) > 0 && extent.Covers(o.ID) {
			if list.Remaining++; list.Remaining <= maxListed {
				list.Objects = append(list.Objects, o.Encode())
			}
		}
	}
	if list.Remaining == 0 {
		s.Log.EndExport(req.Reader)
	}
	return list, nil
}

func parseObjectID(req *backupwire.ReadBackupRequest) (engine.ObjectID, error) {
	id, err := engine.ParseObjectID(req.GetObjectID())
	if err != nil {
		return id, errcode.Wrap(errcode.InvalidArgument, err)
	}
	return id, nil
}

// ReadBackupObject implements the RPC.
func (s *Service) ReadBackupObject(ctx context.Context, req *backupwire.ReadBackupRequest) (*backupwire.BackupPiece, error) {
	if err := s.checkRead(req); err != nil {
		return nil, err
	}
	id, err := parseObjectID(req)
	if err == nil {
		err = s.Log.HoldObjects(req.Reader)
	}
	if err != nil {
		return nil, err
	}
	store := s.Reader.Topics.Store()
	o, listed := store.Object(id)
	if !listed {
		return &backupwire.BackupPiece{Overtaken: true}, nil
	}
	if req.Start < 0 || req.Start >= o.Size {
		return nil, errcode.New(errcode.InvalidArgument, "byte %d is outside object %s", req.Start, id)
	}
	if req.Verify && req.Start == 0 {
		_ = store.CheckObject(ctx, id) // the read shows a copy that failed as missing
	}
	data := make([]byte, min(o.Size-req.Start, pieceSize))
	n, err := store.ReadObject(id, data, req.Start)
	if n == len(data) {
		return &backupwire.BackupPiece{Data: data}, nil
	}
	missing, isMissing := errors.AsType[*engine.MissingError](err)
	switch {
	case isMissing && (missing.Place != "" || slices.ContainsFunc(s.Log.Lack().Lost, func(o engine.Object) bool { return o.ID == id })):
		return &backupwire.BackupPiece{Lost: new(err.Error())}, nil
	case isMissing, errors.Is(err, engine.ErrPending):
		return nil, errcode.New(errcode.Busy, "the leader has no copy of object %s yet", id)
	case errors.Is(err, engine.ErrNotFound):
		return &backupwire.BackupPiece{Overtaken: true}, nil
	}
	return nil, s.Reader.Explain(err)
}

// copyObjects writes the manifest's objects, each once it has been verified.
func (c *Copy) copyObjects(ctx context.Context, m *Manifest, w *writer) error {
	var after *string
	var data []byte
	var done int64
	for left := m.GetObjects(); left > 0 && w.err == nil; {
		list, err := call(ctx, c, c.stub.ListBackupObjects, &backupwire.ReadBackupRequest{Reader: c.reader, Manifest: m, ObjectID: after})
		switch {
		case err != nil:
			return err
		case list.Remaining != left || len(list.Objects) == 0:
			return replication.ErrOvertaken
		}
		for _, encoded := range list.Objects {
			o, err := decodeObject(encoded)
			if err == nil {
				data, err = c.readObject(ctx, m, o, data)
			}
			if err != nil {
				return err
			}
			if w.object(o, data); w.err != nil {
				break
			}
			if left, after, done = left-1, new(o.ID.String()), done+o.Size; c.ArchiveProgress != nil {
				c.ArchiveProgress(done, m.GetObjectBytes())
			}
		}
	}
	return w.err
}

// endHold asks for the objects after the manifest's last, since an empty list ends the leader's hold. Otherwise the
// backup would hold up retention, and count against the limit, until the hold lapsed.
func (c *Copy) endHold(ctx context.Context, m *Manifest) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	beyond := engine.ObjectID{Term: uint64(m.LastTerm), Index: uint64(m.LastIndex) + 1}
	_, _ = locate.Call(ctx, &c.leader, c.target, c.stub.ListBackupObjects, &backupwire.ReadBackupRequest{Reader: c.reader, Manifest: m, ObjectID: new(beyond.String())})
}

// readObject returns an object's bytes in buffer. If they are wrong it asks once more, and has the leader verify its
// copy first, and so mend it from another replica or fetch it from the bucket anew.
func (c *Copy) readObject(ctx context.Context, m *Manifest, o engine.Object, buffer []byte) (data []byte, err error) {
	for _, verify := range []bool{false, true} {
		for data = slices.Grow(buffer[:0], int(o.Size)); int64(len(data)) < o.Size; {
			piece, err := c.read(ctx, c.stub.ReadBackupObject, &backupwire.ReadBackupRequest{
				Manifest: m, ObjectID: new(o.ID.String()), Start: int64(len(data)), Verify: verify,
			})
			if err != nil {
				return nil, err
			}
			data = append(data, piece...)
		}
		if err = verifyObject(ctx, o, data); !errors.Is(err, engine.ErrInvalid) {
			return data, err
		}
	}
	return nil, errcode.New(errcode.Damaged, "no whole backup can be made: object %s arrived damaged twice: %v", o.ID, err)
}

func decodeObject(encoded []byte) (engine.Object, error) {
	o, err := engine.DecodeObject(encoded)
	if err == nil && (o.Size <= 0 || o.Size > engine.MaxObjectSize) {
		err = fmt.Errorf("the size of object %s is out of range", o.ID)
	}
	return o, err
}

func verifyObject(ctx context.Context, o engine.Object, data []byte) error {
	if int64(len(data)) != o.Size {
		return fmt.Errorf("%w: it has %d bytes, not %d", engine.ErrInvalid, len(data), o.Size)
	}
	return engine.VerifyObject(ctx, o, bytes.NewReader(data))
}
