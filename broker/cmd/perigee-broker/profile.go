//go:build profile && unix

package main

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"runtime/pprof"
	"syscall"
)

// In a build for the benchmark's --profiles, SIGUSR1 starts a CPU profile, and SIGUSR2 ends it and writes it
// to PERIGEE_PROFILE_DIR/PID.prof.
func init() {
	path := filepath.Join(os.Getenv("PERIGEE_PROFILE_DIR"), fmt.Sprintf("%d.prof", os.Getpid()))
	start, stop := make(chan os.Signal, 1), make(chan os.Signal, 1)
	signal.Notify(start, syscall.SIGUSR1)
	signal.Notify(stop, syscall.SIGUSR2)
	go func() {
		for range start {
			if err := profileUntil(stop, path); err != nil {
				slog.Error("cannot write a profile", "error", err)
			}
		}
	}()
}

func profileUntil(stop <-chan os.Signal, path string) error {
	var profile bytes.Buffer
	if err := pprof.StartCPUProfile(&profile); err != nil {
		return err
	}
	<-stop
	pprof.StopCPUProfile()
	// The file appears whole, because the benchmark takes it as soon as it is there.
	if err := os.WriteFile(path+".partial", profile.Bytes(), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".partial", path)
}
