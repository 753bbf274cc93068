package mapped

// Use calls fn with a mapping of at least the first length bytes of a file. fn must not keep it.
func (c *Cache) Use(path string, length int64, fn func(*Region) error) error {
	s, err := c.acquire(path, length)
	if err != nil {
		return err
	}
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.release()
	}()
	return fn(s.Region)
}
