package links

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
)

// identify returns the host whose process holds the other end of an accepted connection.
func (n *Network) identify(accepted net.Conn) (Host, error) {
	inode, err := socketInode(accepted.RemoteAddr().(*net.TCPAddr), accepted.LocalAddr().(*net.TCPAddr))
	if err != nil {
		return "", err
	}
	socket := fmt.Sprintf("socket:[%d]", inode)
	for host, pid := range n.attached() {
		if holds(pid, socket) {
			return host, nil
		}
	}
	return Clients, nil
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
