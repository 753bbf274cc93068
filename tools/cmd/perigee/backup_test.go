package main_test

import (
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestBackupAndRestore(t *testing.T) {
	t.Parallel()
	nameServer, c := startNameServer(t)
	b := startBroker(t, t.TempDir(), "--nameserver", c.nameServer)
	c.until(succeeds, "cluster", "status")
	c.run("", "send", "t", "precious body")
	before := c.run("", "consume", "t", "--max", "1", "--json")

	file, dir := filepath.Join(t.TempDir(), "a.backup"), t.TempDir()
	c.try("", "store", "backup", file, "--rate", "10").expect(t, 2, "1MiB or more")
	c.try("", "store", "backup", file, "--broker-group", "z").expect(t, 1, "not registered; there are: a")
	c.run("", "store", "backup", file, "--rate", "1MiB")
	c.try("", "store", "backup", file).expect(t, 1, "never replaces")
	c.try("", "store", "verify", file).expect(t, 0, "No damage")
	c.try("", "store", "restore", file, dir).expect(t, 1, "a/n1 is running")

	b.signal(syscall.SIGTERM).wait().expect(t, 0)
	c.try("", "store", "restore", file, dir).expect(t, 0, "restart any NameServer", "--after-term", "perigee-broker --dir")
	startBroker(t, dir, "--nameserver", c.nameServer)
	c.until(succeeds, "cluster", "status")
	if after := c.run("", "consume", "t", "--max", "1", "--json"); after != before {
		t.Errorf("restored %s from %s", after, before)
	}

	nameServer.signal(syscall.SIGTERM).wait().expect(t, 0)
	c.try("", "store", "restore", file, t.TempDir()).expect(t, 1, "add --offline")
	patch(t, file, func(b []byte) { b[strings.Index(string(b), "precious")] ^= 1 })
	c.try("", "store", "verify", file).expect(t, 1, "a.backup: at byte ", "damaged")
	c.try("", "store", "restore", file, t.TempDir(), "--offline").expect(t, 1, "a.backup: at byte ", "damaged")
}
