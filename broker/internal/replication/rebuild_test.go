package replication

import (
	"strings"
	"testing"

	"github.com/perigeemq/perigee/storelib/engine"
)

func TestNoReplicaStartsOnAnInterruptedRebuild(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "a")
	m := c.members[0]
	c.withStore(m, func(store *engine.Engine) {
		log, err := NewRebuild(store, new(journal), nil)
		must(t, err)
		must(t, log.Fork(Peer{m.id, m.address()}, 7))
	})
	if err := c.tryStart(m); err == nil || !strings.Contains(err.Error(), "restore that was interrupted") {
		t.Fatalf("got %v", err)
	}
}
