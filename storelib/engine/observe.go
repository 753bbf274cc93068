package engine

import "time"

// ObserveFlushes has fn told how long the disk took over each flush of the log from now on. A large backlog
// is flushed in several steps. The next flush waits for fn, which must not call the engine.
func (e *Engine) ObserveFlushes(fn func(took time.Duration)) { e.log.ObserveFlushes(fn) }
