package commitlog

import "time"

const (
	// Asking the kernel what is in memory costs about as much as a small pread. So it is asked about a
	// whole chunk, and its answer is trusted for a while. A wrong guess costs one fault that waits for the disk.
	chunkSize  = 256 << 10
	chunkTrust = time.Second
)

var processStart = time.Now()

// inMemory reports whether a range of the log can be read through the mapping without waiting for the disk.
func (p pin) inMemory(position int64, size int) bool {
	if p.mapping == nil || p.hot {
		return p.hot
	}
	off := p.offset(position)
	return p.mapping.chunksResident(off, off+int64(size)) || p.mapping.Resident(off, int64(size))
}

// chunksResident reports whether all the chunks that hold the offsets from..to were lately in memory.
func (m *mapping) chunksResident(from, to int64) bool {
	now, chunks := int64(time.Since(processStart)), m.trustedUntil[from/chunkSize:(to+chunkSize-1)/chunkSize]
	for i := range chunks {
		if chunks[i].Load() > now {
			continue
		}
		if !m.Resident((from/chunkSize+int64(i))*chunkSize, int64(len(chunks)-i)*chunkSize) {
			return false
		}
		for ; i < len(chunks); i++ {
			chunks[i].Store(now + int64(chunkTrust))
		}
		break
	}
	return true
}
