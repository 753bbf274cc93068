package links

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
)

var errCallerGone = errors.New("the caller has closed its socket")

// identify returns the host whose process holds the other end of an accepted connection.
func (n *Network) identify(accepted net.Conn) (Host, error) {
	inode, err := callerInode(accepted)
	if errors.Is(err, errCallerGone) {
		// The kernel's list is no snapshot: it can skip a socket while others come and go.
		inode, err = callerInode(accepted)
	}
	if err != nil {
		return "", err
	}
	socket := "socket:[" + inode + "]"
	for host, pid := range n.attached() {
		if holds(pid, socket) {
			return host, nil
		}
	}
	return Clients, nil
}

// callerInode finds the socket whose ports mirror those of accepted. proc_net(5) describes the table.
func callerInode(accepted net.Conn) (string, error) {
	const localColumn, remoteColumn, inodeColumn = 1, 2, 9
	port := func(address net.Addr) []byte { return fmt.Appendf(nil, ":%04X", address.(*net.TCPAddr).Port) }
	local, remote := port(accepted.RemoteAddr()), port(accepted.LocalAddr())
	table, err := os.Open("/proc/net/tcp")
	if err != nil {
		return "", err
	}
	defer table.Close()
	lines := bufio.NewScanner(table)
	for lines.Scan() {
		if !bytes.Contains(lines.Bytes(), local) {
			continue
		}
		fields := bytes.Fields(lines.Bytes())
		if len(fields) > inodeColumn && bytes.HasSuffix(fields[localColumn], local) && bytes.HasSuffix(fields[remoteColumn], remote) &&
			string(fields[inodeColumn]) != "0" {
			return string(fields[inodeColumn]), nil
		}
	}
	return "", errors.Join(errCallerGone, lines.Err())
}

// holds reports whether a process has a file open. One that has ended holds nothing.
func holds(pid int, file string) bool {
	dir := fmt.Sprintf("/proc/%d/fd", pid)
	descriptors, _ := os.ReadDir(dir)
	for _, descriptor := range descriptors {
		if target, _ := os.Readlink(filepath.Join(dir, descriptor.Name())); target == file {
			return true
		}
	}
	return false
}
