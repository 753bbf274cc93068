package procs

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestBlocksDoNotOverlap(t *testing.T) {
	seen := make(map[string]bool)
	for range 3 {
		ports, err := ReservePorts()
		if err != nil {
			t.Fatal(err)
		}
		defer ports.Close()
		var address string
		for ports.Assign(&address) == nil {
			if seen[address] {
				t.Fatalf("%s was assigned twice", address)
			}
			seen[address] = true
		}
	}
	if len(seen) < blockSize {
		t.Fatalf("three blocks gave only %d ports", len(seen))
	}
}

func TestChildGetsFaultSwitchesButNoSettings(t *testing.T) {
	t.Setenv("PERIGEE_NAMESERVER", "inherited")
	t.Setenv("PERIGEE_FAULT_EXAMPLE", "1")
	log := filepath.Join(t.TempDir(), "log")
	p, err := Start(Spec{Path: "sh", Args: []string{"-c", `echo "$PERIGEE_NAMESERVER,$PERIGEE_FAULT_EXAMPLE,$OWN"`}, Env: []string{"OWN=2"}, Log: log})
	if err != nil {
		t.Fatal(err)
	}
	if err := p.Wait(); err != nil {
		t.Fatal(err)
	}
	if output, _ := os.ReadFile(log); string(output) != ",1,2\n" {
		t.Fatalf("the child logged %q", output)
	}
}

func TestTerminateReachesAPausedChild(t *testing.T) {
	p, err := Start(Spec{Path: "sleep", Args: []string{"600"}, Log: filepath.Join(t.TempDir(), "log")})
	if err != nil {
		t.Fatal(err)
	}
	p.Pause()
	if err := p.Terminate(context.Background()); err == nil || !strings.Contains(err.Error(), "terminated") || p.Running() {
		t.Fatalf("Terminate returned %v", err)
	}
}
