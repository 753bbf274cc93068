package monitoring

import (
	"encoding/json"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/cloudwego/kitex/pkg/klog"

	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

const embeddedVariable = "PERIGEE_TEST_EMBEDDED"

// The test's own program plays one that embeds servers and logs JSON.
func TestEmbeddedServersWriteOnlyThroughSlog(t *testing.T) {
	if os.Getenv(embeddedVariable) != "" {
		slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelDebug})))
		perigeetest.Start(t, perigeetest.Config{})
		klog.Warn("a line of Kitex's")
		return
	}
	t.Parallel()
	var stderr strings.Builder
	program := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	program.Env, program.Stderr = append(os.Environ(), embeddedVariable+"=1"), &stderr
	fixture.Must(t, program.Run())
	for line := range strings.Lines(stderr.String()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
	if !strings.Contains(stderr.String(), "a line of Kitex's") {
		t.Errorf("Kitex's lines are lost: %s", &stderr)
	}
}
