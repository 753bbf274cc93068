package engine

import "time"

// ObserveFlushes has fn told how long the disk took over each flush of the log from now on. A large backlog
// is flushed in several steps. The next flush waits for fn, which must not call the engine.
func (e *Engine) ObserveFlushes(fn func(took time.Duration)) { e.log.ObserveFlushes(fn) }

// LogTraffic counts the bytes that have taken each way into and out of the log since Open.
type LogTraffic struct {
	Mapped uint64 // appended through a mapping
	Warmed uint64 // brought into memory ahead of the appends
	Lent   uint64 // given out by the Lend methods
	Copied uint64 // read with pread by Read, ReadBatch and View
}

// LogTraffic returns the counts so far.
func (e *Engine) LogTraffic() LogTraffic { return LogTraffic(e.log.Traffic()) }
