package registrar

import (
	"context"
	"sync"
)

// published knows which catalog version each NameServer that answers holds.
type published struct {
	mu       sync.Mutex
	versions map[*reporter]int64
	progress chan struct{} // closed at the next change; nil while nobody waits
}

// note records the outcome of a report. A NameServer that does not answer is not waited for.
func (p *published) note(to *reporter, answers bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.versions == nil {
		p.versions = make(map[*reporter]int64)
	}
	if p.versions[to] = to.catalogVersion; !answers {
		delete(p.versions, to)
	}
	if p.progress != nil {
		close(p.progress)
		p.progress = nil
	}
}

// behind returns nil if no NameServer lacks version, and otherwise a channel to wait on.
func (p *published) behind(version int64) <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, held := range p.versions {
		if held < version {
			if p.progress == nil {
				p.progress = make(chan struct{})
			}
			return p.progress
		}
	}
	return nil
}

// NewestCatalog returns the highest version of this cluster's catalog that a NameServer holds.
func (r *Registrar) NewestCatalog() (version int64) {
	r.published.mu.Lock()
	defer r.published.mu.Unlock()
	for _, held := range r.published.versions {
		version = max(version, held)
	}
	return version
}

// AwaitCatalog returns once every NameServer that answers holds a catalog version, or when ctx ends.
func (r *Registrar) AwaitCatalog(ctx context.Context, version int64) {
	for progress := r.published.behind(version); progress != nil; progress = r.published.behind(version) {
		select {
		case <-progress:
		case <-ctx.Done():
			return
		}
	}
}

// Registered returns how many NameServers accepted the broker's last report to them.
func (r *Registrar) Registered() int {
	r.published.mu.Lock()
	defer r.published.mu.Unlock()
	return len(r.published.versions)
}
