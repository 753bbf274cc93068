package trial

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// changeRequest is what a workflow is started with, in the console's JSON.
type changeRequest struct {
	Kind        admin.ChangeKind `json:"kind"`
	Queues      int              `json:"queues"`
	NameServers []string         `json:"nameservers,omitempty"`
}

// byConsole reports whether perigee-console drives this trial's workflows, rather than the perigee command.
// Four seeds in a row pair each driver with each step at which a migration is struck.
func (t *Trial) byConsole() bool { return t.config.Seed/2%2 == 1 }

// push makes sure that a process is taking c on from the step that it is at.
func (t *Trial) push(ctx context.Context, c *change, now step) (err error) {
	running := c.driver != nil && c.driver.Running()
	if running && (!t.byConsole() || now != unbegun || c.asking.Load()) || time.Since(c.started) < rerunPause {
		return nil
	}
	c.started = time.Now()
	here := "--nameserver=" + strings.Join(t.Cluster.Addresses(), ",")
	if !t.byConsole() {
		args := []string{"topic", string(c.Kind), c.topic}
		if c.Kind == admin.ChangeMigrate {
			args = []string{"migrate", "start", "--wait", "--topic=" + c.topic, "--to-nameserver=" + strings.Join(c.NameServers, ",")}
		}
		return t.startDriver(c, t.config.Servers.Command, append(args, fmt.Sprint("--queues=", c.Queues), here))
	}
	if !running {
		if c.console == "" {
			if err := t.Cluster.AssignAddress(&c.console); err != nil {
				return err
			}
		}
		if err := t.startDriver(c, t.config.Servers.Console, []string{"--listen=" + c.console, here}); err != nil {
			return err
		}
	}
	// A console is asked only to begin. One that starts later has to find the workflow and go on by itself.
	if now == unbegun && c.asking.CompareAndSwap(false, true) {
		c.requests.Go(func() {
			defer c.asking.Store(false)
			t.Note("the console is asked for the %s of %s: %s", c.Kind, c.topic, c.ask(ctx))
		})
	}
	return nil
}

func (t *Trial) startDriver(c *change, path string, args []string) (err error) {
	program := filepath.Base(path)
	t.Note("%s %s", program, strings.Join(args, " "))
	c.driver, err = procs.Start(procs.Spec{
		Path: path, Args: args, Env: t.Cluster.Login(authtest.Admin).Env(), Log: filepath.Join(t.config.Dir, program+".log"),
	})
	return err
}

// ask posts the change to its console, and says what came of that. Only the catalog decides what happens next.
func (c *change) ask(ctx context.Context) string {
	body, err := json.Marshal(c.changeRequest)
	if err != nil {
		return err.Error()
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+c.console+"/api/v1/topics/"+c.topic+"/change", bytes.NewReader(body))
	if err != nil {
		return err.Error()
	}
	request.Header.Set("Content-Type", "application/json")
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	return response.Status
}

func (c *change) kill() {
	if c.driver != nil {
		c.driver.Kill()
	}
	c.requests.Wait()
}
