package main_test

import (
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
)

func TestDevServesTheConsole(t *testing.T) {
	t.Parallel()
	dev, c := startDev(t, t.TempDir())
	c.run("", "send", "orders", "hello")
	response, err := http.Get(dev.await(&dev.stdout, `"console":"(.+?)"`) + "/topics/orders/messages")
	must(t, err)
	defer response.Body.Close()
	if page, err := io.ReadAll(response.Body); err != nil || !strings.Contains(string(page), "</span>hello") {
		t.Errorf("%v: %s", err, page)
	}
	dev.signal(syscall.SIGINT).wait().expect(t, 0)
}
