package batch

import "github.com/perigeemq/perigee/proto/prefetch"

// Room returns how many more bytes the batch can take, Finish included, before its buffer has to grow.
func (b *Builder) Room() int { return cap(b.buf) - b.start - b.Size() }

// Move goes on with the batch in dst, whose contents it overwrites, and returns the buffer that it was in.
// It lets a caller grow a batch through a pool.
func (b *Builder) Move(dst []byte) []byte {
	old := b.buf
	b.buf = dst[:0]
	b.buf = append(b.buf, old...)
	return old
}

// Spare returns where the next message will go.
func (b *Builder) Spare() prefetch.Address { return prefetch.End(b.buf) }

// PrefetchRoom brings into the processor's cache the room for the next entry of the directory, and size bytes of the
// payload's that begin skip bytes on.
func (b *Builder) PrefetchRoom(skip, size int) {
	const entry = 32
	prefetch.Room(b.buf, skip, size)
	prefetch.Room(b.directory, 0, entry)
}

// Prefetch brings the first bytes of the batch, up to most, into the processor's cache.
func (b *Builder) Prefetch(most int) { prefetch.Bytes(b.buf[:min(len(b.buf), most)]) }
