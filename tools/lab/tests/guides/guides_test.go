package guides

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const (
	patience = 4 * time.Minute
	// nextStep is printed before each step, to tell their outputs apart.
	nextStep = "-- next step --"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	address   = regexp.MustCompile(`127\.0\.0\.1:\d+`)
)

// step is a block of a guide that the reader types.
type step struct {
	commands string
	// prints is the block of text after it, if there is one. The output must have those lines, one after the
	// other. Three dots stand for any part of a line.
	prints string
}

func stepsOf(t *testing.T, page string) (steps []step) {
	t.Helper()
	for _, block := range codeBlock.FindAllStringSubmatch(page, -1) {
		switch language, code := block[1], block[2]; {
		case code == "perigee dev\n": // startDev stands for its terminal
		case language == "sh":
			steps = append(steps, step{commands: code})
		case language == "go":
			steps = append(steps, step{commands: "cat > main.go <<'END'\n" + code + "END\n"})
		case language == "text" && len(steps) > 0:
			steps[len(steps)-1].prints = code
		default:
			t.Fatalf("this test cannot run the block:\n%s", block[0])
		}
	}
	return steps
}

func (s step) isShownBy(output string) bool {
	return regexp.MustCompile("(?m)^" + strings.ReplaceAll(regexp.QuoteMeta(s.prints), `\.\.\.`, ".*")).MatchString(output)
}

// start runs a program until the test ends, and then kills it with whatever it has left in the background.
func start(t *testing.T, spec procs.Spec) *procs.Process {
	t.Helper()
	process := fixture.Get(procs.Start(spec))(t)
	t.Cleanup(func() {
		_ = syscall.Kill(-process.Pid(), syscall.SIGKILL) // they may all have ended
		<-process.Done()
	})
	return process
}

// startDev runs `perigee dev` on free ports, and returns its NameServer.
func startDev(t *testing.T, bin string) string {
	t.Helper()
	dir := t.TempDir()
	log := filepath.Join(dir, "log")
	start(t, procs.Spec{Path: procs.ServersIn(bin).Command, Args: []string{"dev", "--dir", filepath.Join(dir, "data"), "--port", "0", "--json"}, Log: log})
	var ready struct {
		NameServer string `json:"nameserver"`
	}
	await.NoError(t, func() error {
		text := fixture.Get(os.ReadFile(log))(t)
		for line := range strings.Lines(string(text)) {
			if json.Unmarshal([]byte(line), &ready) == nil {
				return nil
			}
		}
		return fmt.Errorf("perigee dev is not ready, and has printed %q", text)
	})
	return ready.NameServer
}

// onFreePorts gives each of a page's addresses a free port.
func onFreePorts(t *testing.T, page string) string {
	t.Helper()
	ports := fixture.Get(procs.ReservePorts())(t)
	t.Cleanup(func() { fixture.Must(t, ports.Close()) })
	moved := make(map[string]*string)
	return address.ReplaceAllStringFunc(page, func(written string) string {
		if moved[written] == nil {
			moved[written] = new(string)
			fixture.Must(t, ports.Assign(moved[written]))
		}
		return *moved[written]
	})
}

// follow types a guide into one shell, which ends at the first command that fails. Only the ports and the
// clone's path differ from the page. GOWORK stands for the SDK's recipe in install.md, which downloads, and so is
// left to scripts/check-install.sh.
func follow(t *testing.T, guide, bin string, env ...string) {
	t.Helper()
	clone, dir := fixture.Get(filepath.Abs("../../../.."))(t), t.TempDir()
	page := string(fixture.Get(os.ReadFile(filepath.Join(clone, "docs", guide)))(t))
	steps := stepsOf(t, strings.ReplaceAll(onFreePorts(t, page), "$HOME/perigee", clone))
	script := `cd "$0"` + "\n"
	for _, s := range steps {
		script += "echo '" + nextStep + "'\n" + s.commands
	}
	log := filepath.Join(dir, "output")
	shell := start(t, procs.Spec{
		Path: "bash", Args: []string{"-e", "-o", "pipefail", "-c", script, dir}, Log: log,
		Env: append(env, "PATH="+bin+":"+os.Getenv("PATH"), "GOWORK="+filepath.Join(clone, "go.work")),
	})
	var err error
	select {
	case <-shell.Done():
		err = shell.Wait()
	case <-time.After(patience):
		err = os.ErrDeadlineExceeded
	}
	output := string(fixture.Get(os.ReadFile(log))(t))
	t.Log(output)
	outputs := strings.Split(output, nextStep+"\n")[1:]
	if err != nil || len(outputs) != len(steps) || len(steps) == 0 {
		t.Fatalf("the guide ended in step %d of %d: %v", len(outputs), len(steps), err)
	}
	for i, s := range steps {
		if !s.isShownBy(outputs[i]) {
			t.Errorf("after\n%sthe guide shows\n%sbut the output is\n%s", s.commands, s.prints, outputs[i])
		}
	}
}

func TestTheGuidesRunAsWritten(t *testing.T) {
	bin := filepath.Dir(fixture.Programs(t).Command)
	for _, guide := range []string{"start.md", "jobs.md"} {
		t.Run(guide, func(t *testing.T) {
			t.Parallel()
			follow(t, guide, bin, "PERIGEE_NAMESERVER="+startDev(t, bin))
		})
	}
	t.Run("production.md", func(t *testing.T) {
		t.Parallel()
		if _, err := exec.LookPath("openssl"); err != nil {
			t.Skip("there is no openssl on PATH")
		}
		follow(t, "production.md", bin)
	})
}
