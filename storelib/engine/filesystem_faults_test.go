//go:build faults

package engine

import (
	"testing"

	"github.com/perigeemq/perigee/storelib/storetest"
)

func TestOpenObeysTheFaultDirectory(t *testing.T) {
	m := newMachine(t.TempDir())
	t.Setenv(storetest.EnvFaultDir, m.faultDir)
	e, err := Open(m.dir, Options{})
	must(t, err)
	defer e.Close()
	must(t, storetest.SetFreeSpace(m.faultDir, 1234))
	if usage, err := e.Usage(); err != nil || usage.Free != 1234 {
		t.Fatalf("usage %+v, error %v", usage, err)
	}
	must(t, storetest.FailSyncs(m.faultDir, true))
	if e.WriteMeta("vote", nil) == nil {
		t.Fatal("the sync did not fail")
	}
}
