package engine

import (
	"context"
	"errors"
	"iter"
	"time"
)

// This file fixes the signatures so that dependent code compiles. Nothing in it works yet.

type (
	Engine struct{}
	Queue  struct{}
)

var errTODO = errors.ErrUnsupported

func Open(dir string, o Options) (*Engine, error)                                 { return nil, errTODO }
func Verify(ctx context.Context, dir string) (Report, error)                      { return Report{}, errTODO }
func Dump(dir string, fn func(h Header, position int64, data []byte) error) error { return errTODO }
func BaseState(portable []byte) ([]byte, error)                                   { return nil, errTODO }
func ValidateTopic(topic string) error                                            { return errTODO }
func (e *Engine) Close() error                                                    { return errTODO }
func (e *Engine) Recovered() Recovery                                             { return Recovery{} }
func (e *Engine) ClearSuspect() error                                             { return errTODO }
func (e *Engine) MarkSuspect() error                                              { return errTODO }
func (e *Engine) Failed() <-chan struct{}                                         { return nil }
func (e *Engine) Err() error                                                      { return errTODO }
func (e *Engine) Append(records []Record) error                                   { return errTODO }
func (e *Engine) FirstIndex() uint64                                              { return 0 }
func (e *Engine) LastIndex() uint64                                               { return 0 }
func (e *Engine) Header(index uint64) (h Header, size int, err error)             { return h, 0, errTODO }
func (e *Engine) Read(index uint64, dst []byte) (Header, []byte, error) {
	return Header{}, dst, errTODO
}
func (e *Engine) View(index uint64, fn func(h Header, position int64, data []byte) error) error {
	return errTODO
}
func (e *Engine) Truncate(from uint64) error { return errTODO }
func (e *Engine) Sync() error                { return errTODO }
func (e *Engine) Repair(d *DamageError, fetch func(index uint64) (Record, error)) error {
	return errTODO
}
func (e *Engine) Scrub(ctx context.Context, bytesPerSecond int64) iter.Seq2[*DamageError, error] {
	return nil
}
func (e *Engine) Segments() []Segment { return nil }
func (e *Engine) Expired(now time.Time, maxAge time.Duration, maxBytes int64) (through uint64, roll bool) {
	return 0, false
}
func (e *Engine) Trim(through uint64)                              {}
func (e *Engine) Usage() (Usage, error)                            { return Usage{}, errTODO }
func (e *Engine) Queue(id QueueID) (*Queue, error)                 { return nil, errTODO }
func (e *Engine) DropTopic(topic string)                           {}
func (q *Queue) Append(b Batch) (Entry, error)                     { return Entry{}, errTODO }
func (q *Queue) Bounds() (start, end uint64)                       { return 0, 0 }
func (q *Queue) Entries(from uint64, dst []Entry) ([]Entry, error) { return nil, errTODO }
func (q *Queue) OffsetAt(timeMs int64) (uint64, error)             { return 0, errTODO }
func (q *Queue) OffsetAfterTerm(term uint64) (uint64, error)       { return 0, errTODO }
func (e *Engine) ReadBatch(en Entry, dst []byte) ([]byte, error)   { return dst, errTODO }
func (e *Engine) ByOrdinal(ordinal uint64) (QueueID, Entry, error) {
	return QueueID{}, Entry{}, errTODO
}
func (e *Engine) ByKey(topic string, hash uint64, sinceMs, untilMs int64) iter.Seq2[Located, error] {
	return nil
}
func (e *Engine) ByTime(topic string, sinceMs, untilMs int64) iter.Seq2[Located, error] { return nil }
func (e *Engine) StartsSegment(index uint64) bool                                       { return false }
func (e *Engine) Checkpoint(index, term uint64, state []byte) (done <-chan error)       { return nil }
func (e *Engine) Base() (index, term uint64, portable []byte, err error)                { return 0, 0, nil, errTODO }
func (e *Engine) Install(portable []byte) (Recovery, error)                             { return Recovery{}, errTODO }
func (e *Engine) ReadMeta(name string) ([]byte, error)                                  { return nil, errTODO }
func (e *Engine) WriteMeta(name string, b []byte) error                                 { return errTODO }
