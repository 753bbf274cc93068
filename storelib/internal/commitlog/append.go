package commitlog

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
	"github.com/perigeemq/perigee/storelib/vfs"
)

const (
	// A segment's reservation doubles, by at least minReserve and at most maxReserve at a time.
	minReserve = 1 << 20
	maxReserve = 64 << 20
	// For a system call, data shorter than copyBelow is copied next to its header, which is cheaper than a part of its own.
	copyBelow = 2 << 10
)

// run is the records of one Append that go to one segment.
type run struct {
	segment  *segment
	file     vfs.File
	mapping  *mapping
	from, to int // a range of the records
	end      point
}

// writer holds the buffers that appends reuse.
type writer struct {
	headers []stored
	runs    []run
	bytes   []byte
	cells   []byte
	parts   [][]byte
}

// Append adds records with the next indexes, all or none. ErrNoSpace and ErrInvalid leave the log usable.
func (l *Log) Append(records []Record) error { return l.add(records, false) }

// AppendAhead is Append without the flush of SyncFlush. The caller follows it with FlushThrough, on another goroutine,
// so that one group of records is written while the one before it is synced.
func (l *Log) AppendAhead(records []Record) error { return l.add(records, true) }

func (l *Log) add(records []Record, ahead bool) error {
	l.appendMu.Lock()
	defer l.appendMu.Unlock()
	active, err := l.awaitRoom()
	if err != nil || len(records) == 0 {
		return err
	}
	w := &l.writer
	durable, err := l.plan(active, records)
	if err != nil {
		return err
	}
	durable = durable || !ahead && l.syncFlush.Load()
	end := w.runs[len(w.runs)-1].end.position
	size := end - active.end.position
	l.mu.Lock()
	l.pace.appending(size, durable || ahead)
	// The sender of a record that waits alone may send no more until it is flushed, however large it is.
	if ahead && (len(records) > 1 || l.flushed.position < active.end.position) {
		l.pace.awaiting(end - l.flushed.position)
	}
	pace := l.pace
	l.mu.Unlock()
	if err := l.reserve(pace); err != nil {
		return err
	}
	// Each small page of a mapping is faulted in and then write-protected on its own, where a system call makes folios
	// as large as the write. Only a store that is opened to sync everything leaves the mapping for that.
	direct := l.o.SyncFlush && size >= largeAppend && !pace.bulk
	for i := range w.runs {
		if err := l.writeRun(&w.runs[i], records, pace.bulk, direct); err != nil {
			return errors.Join(l.o.Failure.Trip(err), l.abandon())
		}
	}
	l.publish()
	if last := &w.runs[len(w.runs)-1]; !direct {
		l.warmAhead(last.mapping, last.segment.offset(last.end.position), last.segment.reserved, pace.window())
	}
	if durable {
		return l.flush()
	}
	return nil
}

func (l *Log) writeRun(r *run, records []Record, bulk, direct bool) error {
	w, s, m := &l.writer, r.segment, r.mapping
	if r.from == r.to {
		return nil
	}
	headers, records := w.headers[r.from:r.to], records[r.from:r.to]
	from, to := s.offset(headers[0].position), s.offset(r.end.position)
	if err := l.choosePages(m, r.file, from, bulk); err != nil {
		return err
	}
	if direct {
		return w.write(s.geometry, r.file, copyBelow, headers, records)
	}
	l.counts.mapped.Add(uint64(to - from))
	err := m.claim(from, to)
	if err == nil {
		// One copy stores its bytes in any order. With a copy for each header and each record's data, a
		// process that is killed leaves no record after an unfinished one, which Open would take for a loss.
		err = w.write(s.geometry, m, 0, headers, records)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", s.path, err)
	}
	return nil
}

// plan splits records into runs. Where a segment rolls depends on the records alone, not on how
// they are grouped into calls.
func (l *Log) plan(active *segment, records []Record) (durable bool, err error) {
	w := &l.writer
	w.headers = w.headers[:0]
	w.runs = append(w.runs[:0], run{segment: active, file: active.file, end: active.end})
	for i, r := range records {
		last := &w.runs[len(w.runs)-1]
		if r.Index != last.end.index {
			return false, fmt.Errorf("%w: record %d where %d is next", storeerr.ErrInvalid, r.Index, last.end.index)
		}
		if len(r.Data) > MaxData {
			return false, fmt.Errorf("%w: record of %d bytes, the limit is %d", storeerr.ErrInvalid, len(r.Data), MaxData)
		}
		h := describe(r, last.end.position)
		start := last.segment.start.position
		if h.position > start && (r.Roll || h.end().position-start > l.o.SegmentSize) {
			w.runs = append(w.runs, run{segment: l.newSegment(last.end), from: i})
			last = &w.runs[len(w.runs)-1]
		}
		last.to, last.end = i+1, h.end()
		w.headers = append(w.headers, h)
		durable = durable || r.Sync
	}
	return durable, nil
}

// SetSyncFlush replaces Options.SyncFlush for the appends that follow.
func (l *Log) SetSyncFlush(on bool) { l.syncFlush.Store(on) }

func (l *Log) newSegment(start point) *segment {
	return &segment{
		geometry: geometry{start: start, cells: uint32((l.o.SegmentSize + stride - 1) / stride)},
		path:     filepath.Join(l.dir, segmentName(start.position)),
		end:      start,
	}
}

// create makes the file of a new segment. On an error the caller closes and removes it.
func (l *Log) create(s *segment) (err error) {
	if err := l.takeSpare(s); err != nil {
		return err
	}
	if s.file, err = l.o.FS.Open(s.path, vfs.Create); err != nil {
		return err
	}
	s.reserved = max(s.reserved, s.offset(s.start.position))
	if err := s.file.Reserve(s.reserved); err != nil {
		return err
	}
	return writeGeometry(s.file, s.geometry)
}

func writeGeometry(f vfs.File, l geometry) error {
	if err := f.Write(0, l.encode()); err != nil {
		return err
	}
	return f.Write(blockSize, l.encode())
}

// reserve gets all the space that the runs need, and maps it, before a byte of them is written.
func (l *Log) reserve(pace pace) error {
	for i := range l.writer.runs {
		r := &l.writer.runs[i]
		var err error
		if i > 0 {
			err = l.create(r.segment)
			r.file = r.segment.file
		}
		if err == nil {
			err = l.grow(r.segment, r.file, r.end.position, pace)
		}
		if err == nil {
			l.mu.Lock()
			err = l.mapThrough(r.segment, r.end.position)
			r.mapping, r.segment.touched = r.segment.mapping, true
			l.mu.Unlock()
		}
		if err == nil {
			continue
		}
		if !errors.Is(err, storeerr.ErrNoSpace) {
			err = l.o.Failure.Trip(err)
		}
		if undoErr := l.abandon(); undoErr != nil {
			return l.o.Failure.Trip(undoErr)
		}
		return err
	}
	return nil
}

// grow reserves space up to a position, and if the disk allows for the window beyond it.
func (l *Log) grow(s *segment, f vfs.File, end int64, pace pace) error {
	need, full := s.offset(end), s.offset(s.start.position+l.o.SegmentSize)
	step, ahead := min(max(end-s.start.position, minReserve), maxReserve), int64(0)
	if pace.bulk {
		step, ahead = maxReserve, pace.window()+hugePage
	}
	if max(need, min(need+ahead, full)) <= s.reserved {
		return nil
	}
	size := max(need, min(need+step, full))
	// A step must not take the last of the disk: retention needs room for a checkpoint to free any.
	if _, free, err := l.o.FS.Space(l.dir); err == nil && free < 4*step {
		size = min(size, need+free/8)
	}
	err := f.Reserve(size)
	if errors.Is(err, storeerr.ErrNoSpace) && size > need {
		size = need
		err = f.Reserve(size)
	}
	if err == nil {
		s.reserved = max(s.reserved, size)
	}
	return err
}

// GiveBack frees the space that is reserved ahead of the appends, but for a little, and reports whether there was any.
// It is for a full disk, on which that may be all that retention has to work with.
func (l *Log) GiveBack() bool {
	l.appendMu.Lock()
	defer l.appendMu.Unlock()
	if l.writable() != nil {
		return false
	}
	l.spare.mu.Lock()
	spared := l.spare.mapping != nil
	if spared {
		l.removeSpare()
	}
	l.spare.mu.Unlock()
	l.mu.Lock()
	s := l.active()
	m, file, size := s.mapping, s.file, s.offset(s.end.position)+minReserve/16
	l.mu.Unlock()
	if s.reserved <= size {
		return spared
	}
	if m != nil {
		m.to.Store(0)
		m.warmMu.Lock()
		defer m.warmMu.Unlock()
		m.warmed = 0
	}
	if file.Truncate(size) != nil { // failing to only leaves the disk full
		return spared
	}
	s.reserved = size
	return true
}

// abandon removes the segments made for an append that failed.
func (l *Log) abandon() error {
	var made []*segment
	for _, r := range l.writer.runs[1:] {
		l.mu.Lock()
		l.dropMapping(r.segment)
		l.mu.Unlock()
		r.segment.closeFile()
		made = append(made, r.segment)
	}
	l.unmapDropped()
	return l.remove(made)
}

// remove durably deletes the files of segments, newest first.
func (l *Log) remove(segments []*segment) error {
	if len(segments) == 0 {
		return nil
	}
	for i := len(segments) - 1; i >= 0; i-- {
		if err := l.o.FS.Remove(segments[i].path); err != nil {
			return err
		}
	}
	return l.o.FS.SyncDir(l.dir)
}

// target is a file or its mapping.
type target interface {
	Write(off int64, parts ...[]byte) error
}

// write writes consecutive records, and the cells that name them. Data shorter than gather shares a part
// with its neighbours.
func (w *writer) write(l geometry, f target, gather int, headers []stored, records []Record) error {
	if len(headers) == 0 {
		return nil
	}
	w.bytes, w.cells, w.parts = w.bytes[:0], w.cells[:0], w.parts[:0]
	// If bytes is reallocated, earlier parts go on pointing at the old array, which still holds them.
	taken := 0
	for i, h := range headers {
		w.bytes = h.appendTo(w.bytes)
		w.cells = l.appendCells(w.cells, h)
		if data := records[i].Data; len(data) < gather {
			w.bytes = append(w.bytes, data...)
		} else {
			w.parts = append(w.parts, w.bytes[taken:], data)
			taken = len(w.bytes)
		}
	}
	w.parts = append(w.parts, w.bytes[taken:])
	err := f.Write(l.offset(headers[0].position), w.parts...)
	if err == nil && len(w.cells) > 0 {
		w.parts[0] = w.cells
		err = f.Write(tableOffset+l.cellsBefore(headers[0].position)*cellSize, w.parts[:1]...)
	}
	clear(w.parts) // the data is the caller's
	return err
}

// publish shows the written runs to readers and to the flusher.
func (l *Log) publish() {
	w := &l.writer
	for _, r := range w.runs[:len(w.runs)-1] {
		// A segment that rolled early gives back its reservation. Failing to only wastes space.
		if size := r.segment.offset(r.end.position); r.segment.reserved-size >= minReserve/2 && r.file.Truncate(size) == nil {
			r.segment.reserved = size
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, r := range w.runs {
		if i > 0 {
			l.segments = append(l.segments, r.segment)
			l.open = append(l.open, r.segment)
		}
		if r.segment.empty() {
			r.segment.firstTime = w.headers[r.from].Time
		}
		l.notePages(r.segment, w.headers[r.from:r.to])
		wasNearlyFull := l.nearlyFull(r.segment)
		if r.segment.end = r.end; !wasNearlyFull && l.nearlyFull(r.segment) {
			l.wakeWarmer()
		}
		if since := r.end.position - l.lastStop().position; since >= l.flushStep() || since > 0 && i < len(w.runs)-1 {
			l.stops = append(l.stops, r.end)
		}
	}
	for _, h := range w.headers {
		l.recent[h.Index%recentRecords] = h
	}
	if l.backlogOver(4) {
		l.wakeFlusher()
	}
}
