// Package backup copies a running broker group to a file, and makes a data directory from such a file.
// docs/format/backup.md describes the file.
package backup

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/backupwire"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/internal/crc"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	magic = "PGBK"
	// A backup has the earlier format unless it holds objects.
	formatLog     = 1
	formatArchive = 2

	preambleSize    = 8 // magic, version
	blockHeaderSize = 5 // kind, size
	checksumSize    = 4
	maxBlock        = 16 << 20
	maxBase         = 1 << 30
	// maxTerm keeps a lease's token, which is the term shifted left by 40 bits, positive.
	maxTerm = 1<<23 - 1
)

// The kinds of block, in the order in which they come.
const (
	blockManifest = 'M'
	blockBase     = 'B'
	blockEntries  = 'L'
	blockObject   = 'O'
	blockData     = 'D'
	blockEnd      = 'E'
)

var le = binary.LittleEndian

// Manifest says what a backup holds.
type Manifest = backupwire.Manifest

func extentOf(m *Manifest) replication.Extent {
	return replication.Extent{
		Base: replication.Index(m.BaseIndex), Last: replication.Index(m.LastIndex), LastTerm: replication.Term(m.LastTerm), Objects: m.GetObjects(),
	}
}

func formatOf(m *Manifest) uint32 {
	if m.GetObjects() > 0 {
		return formatArchive
	}
	return formatLog
}

func baseChecksum(base []byte) int32 {
	// Not a CRC: the base ends in its own, which would make that of the whole a constant.
	sum := sha256.Sum256(base)
	return int32(le.Uint32(sum[:]))
}

func checkManifest(m *Manifest) error {
	if m == nil || m.ClusterID == 0 || m.BaseIndex < 0 || m.LastIndex <= m.BaseIndex || m.LastTerm < 1 || m.LastTerm > maxTerm ||
		m.BaseSize < 0 || m.BaseSize > maxBase || (m.BaseSize == 0) != (m.BaseIndex == 0) ||
		m.GetObjects() < 0 || m.GetObjectBytes() < m.GetObjects() || m.GetObjects() == 0 && m.GetObjectBytes() != 0 ||
		m.SegmentSize != 0 && (m.SegmentSize < engine.MinSegmentSize || m.SegmentSize > engine.MaxSegmentSize) {
		return errors.New("the manifest's numbers are out of range")
	}
	if v := feature.Reported(m.GetFeatureVersion()); v > feature.Highest {
		return fmt.Errorf("the backup is of feature version %d, and this program understands up to %d; upgrade it", v, feature.Highest)
	}
	return errors.Join(names.Cluster.Check(m.Cluster), names.BrokerGroup.Check(m.Group))
}

// writer writes a backup. The first error ends it.
type writer struct {
	to     io.Writer
	digest hash.Hash
	size   int64
	err    error
}

func newWriter(to io.Writer, m *Manifest) *writer {
	w := &writer{to: to, digest: sha256.New()}
	w.write(le.AppendUint32([]byte(magic), formatOf(m)))
	w.block(blockManifest, frame.Marshal(m))
	return w
}

func (w *writer) write(b []byte) {
	if w.err == nil {
		_, w.err = io.MultiWriter(w.to, w.digest).Write(b)
		w.size += int64(len(b))
	}
}

func (w *writer) block(kind byte, body []byte) {
	header := le.AppendUint32([]byte{kind}, uint32(len(body)))
	w.write(header)
	w.write(body)
	w.write(le.AppendUint32(nil, blockChecksum(header, body)))
}

func (w *writer) object(o engine.Object, data []byte) {
	w.block(blockObject, o.Encode())
	for piece := range slices.Chunk(data, pieceSize) {
		w.block(blockData, piece)
	}
}

func blockChecksum(header, body []byte) uint32 {
	return crc.Update(crc.Update(0, header), body)
}

func (w *writer) end() error {
	w.block(blockEnd, w.digest.Sum(nil))
	return w.err
}
