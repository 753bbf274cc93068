package mapped

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
)

// minLength leaves a small file room to grow before it must be mapped again.
const minLength = 1 << 20

// Cache maps files on demand and keeps a bounded number of mappings, and no descriptors.
type Cache struct {
	limit int

	mu      sync.Mutex
	regions map[string]*shared // nil once closed
}

type shared struct {
	*Region
	refs int // readers, plus one while in the cache
}

// NewCache returns a cache of at most limit mappings, not counting evicted ones still being read.
func NewCache(limit int) *Cache {
	return &Cache{limit: limit, regions: make(map[string]*shared)}
}

// Read is Region.Read for the file at path.
func (c *Cache) Read(path string, off, length int64, fn func([]byte) error) error {
	s, err := c.acquire(path, off+length)
	if err != nil {
		return err
	}
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.release()
	}()
	return s.Read(off, length, fn)
}

func (c *Cache) acquire(path string, length int64) (*shared, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.regions == nil {
		return nil, storeerr.ErrClosed
	}
	if s := c.regions[path]; s != nil && s.Len() >= length {
		s.refs++
		return s, nil
	}
	c.evict(path)
	// Map order is random, and random eviction does not collapse as LRU does when readers cycle
	// through more files than fit.
	for victim := range c.regions {
		if len(c.regions) < c.limit {
			break
		}
		c.evict(victim)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	region, err := Map(f, max(2*length, minLength))
	if err != nil {
		return nil, err
	}
	// The scheduler cannot see a page fault, so each is kept to one page.
	_ = unix.Madvise(region.bytes, unix.MADV_RANDOM) // only advice
	s := &shared{Region: region, refs: 2}
	c.regions[path] = s
	return s, nil
}

// Forget drops the mapping of a file that was removed, which would otherwise keep its space.
func (c *Cache) Forget(path string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.evict(path)
}

// Close drops every mapping, each when its last reader leaves.
func (c *Cache) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for path := range c.regions {
		c.evict(path)
	}
	c.regions = nil
}

func (c *Cache) evict(path string) {
	if s := c.regions[path]; s != nil {
		delete(c.regions, path)
		s.release()
	}
}

func (s *shared) release() {
	if s.refs--; s.refs == 0 {
		s.Close()
	}
}

// Damaged reports whether an error from Read is the fault of the file, not of the process's limits.
func Damaged(err error) bool {
	return errors.Is(err, ErrFault) || errors.Is(err, fs.ErrNotExist)
}
