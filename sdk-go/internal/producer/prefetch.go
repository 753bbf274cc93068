package producer

import "github.com/perigeemq/perigee/proto/prefetch"

// With thousands of active queues, every queue, batch and buffer has left the processor's cache by the time it is
// next used, and waiting for them one after the other would be most of a message's cost. With few,
// a buffer is still in the cache of the core that last sent it, and the release of the lock waits for every store.

const (
	// prefetchAhead is how many batches ahead of its use something is asked for.
	prefetchAhead = 2
	// prefetchBytes of a buffer get the processor's own prefetching started.
	prefetchBytes = 1 << 10
	// Messages without keys follow each other in one batch. The processor keeps ahead of those under streamedSize by
	// itself, and the room for larger ones is asked for streamAhead bytes early.
	streamedSize = 512
	streamAhead  = 2 << 10
)

// prefetchRoom follows the adding of a message, and asks for the room of one like it that is still some way off.
func (b *pending) prefetchRoom(size int, keyed bool) {
	if keyed {
		b.builder.PrefetchRoom(0, min(size, prefetchBytes))
	} else if size >= streamedSize {
		b.builder.PrefetchRoom(streamAhead, min(size, streamAhead))
	}
}

// prefetchBack asks at once for all that adding a message of size bytes will touch.
func (q *queue) prefetchBack(size int) {
	if q.back != nil {
		prefetch.Value(q.back)
		q.spare.Fetch(min(size, prefetchBytes))
	}
}

// prefetchSuccessors asks for what follows q among the ready queues.
func (q *queue) prefetchSuccessors() {
	if next := q.nextReady; next != nil {
		prefetch.Value(next.unfixed)
		prefetch.Value(next.nextReady)
	}
}

// prefetchBytes asks for the batches that are sealed after the one at i.
func (r *request) prefetchBytes(i int) {
	if i += prefetchAhead; i < len(r.parcels) {
		r.parcels[i].batch.builder.Prefetch(prefetchBytes)
	}
	if i += prefetchAhead; i < len(r.parcels) {
		prefetch.Value(r.parcels[i].batch)
	}
}

// prefetchState asks for the queues and batches that are settled after the one at i.
func (r *request) prefetchState(i int) {
	if i += prefetchAhead; i < len(r.parcels) {
		prefetch.Value(r.parcels[i].queue)
		prefetch.Value(r.parcels[i].batch)
	}
}
