package commitlog

import "time"

// ObserveFlushes has fn told how long the disk took over each flush from now on.
func (l *Log) ObserveFlushes(fn func(time.Duration)) { l.observer.Store(&fn) }

func (l *Log) observeFlush(began time.Time) {
	if fn := l.observer.Load(); fn != nil {
		(*fn)(time.Since(began))
	}
}
