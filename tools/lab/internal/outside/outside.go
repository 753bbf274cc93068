// Package outside runs other projects' clients in tests: Java programs with Maven's artifacts, Python programs with
// PyPI's packages and Node programs with npm's. Such clients look for addresses of their own accord, so a suite that
// uses them runs in a network namespace that has only loopback.
//
//	var client = outside.PyPI("rocketmq==0.4.4")
//
//	func TestMain(m *testing.M) { outside.Main(m, client) }
//
//	func TestClient(t *testing.T) {
//		client.Need(t)
//		run := client.Start(t, outside.Program{Main: "python/client.py", Scenes: []string{"send"}})
//		t.Run("send", func(t *testing.T) { run.Await(t, "send") })
//	}
//
// A program is costly to start, so one runs many scenes side by side. Scenes.java, scenes.py and scenes.js do that,
// and every program can import the one in its language.
package outside

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
)

const (
	// envIsolated is set for the run of a suite that is inside the namespace.
	envIsolated = "LAB_ISOLATED"
	// envFailure, followed by a kit's index, tells that run why the kit could not be installed.
	envFailure = "LAB_KIT_FAILURE_"
)

// errNotIsolated is why this process has more than loopback, or nil.
var errNotIsolated = errors.New("the suite's TestMain does not call outside.Main")

// Main is the TestMain of a suite that uses the kits. It installs those that are not in the cache, and then runs the
// test binary again in the namespace. Where none can be made it runs the tests here, and no kit can be used.
func Main(m *testing.M, kits ...*Kit) {
	if os.Getenv(envIsolated) != "" {
		errNotIsolated = raiseLoopback()
		if errNotIsolated != nil {
			fmt.Fprintln(os.Stderr, errNotIsolated)
			os.Exit(exitNoNamespace)
		}
		for i, kit := range kits {
			kit.listed, kit.failure = true, os.Getenv(fmt.Sprint(envFailure, i))
		}
		m.Run()
		return
	}
	var exit *exec.ExitError
	switch err := rerun(context.Background(), func() []string { return prepare(kits) }); {
	case err == nil:
	case errors.As(err, &exit) && exit.ExitCode() != exitNoNamespace:
		os.Exit(max(exit.ExitCode(), 1))
	default:
		errNotIsolated = fmt.Errorf("cannot make a network namespace: %w", err)
		m.Run()
	}
}

// exitNoNamespace is how the second run ends if it may not set its namespace up. No failed test ends so.
const exitNoNamespace = 77

// prepare does all that needs the network, and returns what to add to the environment of the second run.
func prepare(kits []*Kit) []string {
	env := make([]string, len(kits))
	var installers sync.WaitGroup
	for i, kit := range kits {
		env[i] = fmt.Sprint(envFailure, i, "=")
		if kit.language.tools() == nil {
			installers.Go(func() {
				if _, err := kit.install(context.Background()); err != nil {
					env[i] += err.Error()
				}
			})
		}
	}
	// This downloads the modules of the servers that tests build. If it fails, so will the build, and say why.
	_ = exec.Command("go", "list", "-deps", "github.com/perigeemq/perigee/tools/cmd/...", "github.com/perigeemq/perigee/admin-console/cmd/...").Run()
	installers.Wait()
	return append(env, envIsolated+"=1")
}

// Kit is a language with a set of packages.
type Kit struct {
	language language
	packages []string
	// Main sets these.
	listed  bool
	failure string
}

// Maven returns a kit of artifacts, each GROUP:ARTIFACT:VERSION.
func Maven(artifacts ...string) *Kit { return &Kit{language: java{}, packages: artifacts} }

// PyPI returns a kit of packages, each NAME==VERSION.
func PyPI(packages ...string) *Kit { return &Kit{language: python{}, packages: packages} }

// NPM returns a kit of packages, each NAME@VERSION.
func NPM(packages ...string) *Kit { return &Kit{language: node{}, packages: packages} }

// Need skips the test if the machine lacks the kit's tools or namespaces. It fails the test instead if
// PERIGEE_REQUIRE_JAVA, PERIGEE_REQUIRE_PYTHON or PERIGEE_REQUIRE_NODE, whichever is the kit's, is 1.
func (k *Kit) Need(t testing.TB) {
	t.Helper()
	required := "PERIGEE_REQUIRE_" + k.language.name()
	switch err := errors.Join(k.language.tools(), errNotIsolated); {
	case err != nil && os.Getenv(required) == "1":
		t.Fatalf("%s is set: %v", required, err)
	case err != nil:
		t.Skipf("cannot run %v: %v", k.packages, err)
	case !k.listed:
		t.Fatalf("the suite's TestMain does not give outside.Main the kit of %v", k.packages)
	case k.failure != "":
		t.Fatalf("cannot install %v: %s", k.packages, k.failure)
	}
}

// install returns what the language's search path needs to find the packages.
func (k *Kit) install(ctx context.Context) (string, error) {
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	return k.language.install(ctx, cache, k.packages)
}

func cacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	return filepath.Join(dir, "perigee", "outside"), err
}
