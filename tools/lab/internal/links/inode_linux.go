package links

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"syscall"
)

// These follow sock_diag(7). Reading /proc/net/tcp would do too, but it lists every socket of the machine, which
// takes a tenth of a second once a few thousand are in TIME_WAIT.
const sockDiagByFamily = 20

type socketID struct {
	LocalPort, RemotePort [2]byte // big-endian
	LocalIP, RemoteIP     [16]byte
	Interface             uint32
	Cookie                uint64
}

type diagRequest struct {
	Header                 syscall.NlMsghdr
	Family, Protocol, _, _ uint8
	States                 uint32
	ID                     socketID
}

type diagReply struct {
	Header syscall.NlMsghdr
	_      [4]uint8
	ID     socketID
	_      [4]uint32
	Inode  uint32
}

// socketInode looks up the IPv4 socket with these two ends.
func socketInode(local, remote *net.TCPAddr) (uint32, error) {
	const anyCookie = 1<<64 - 1
	request := diagRequest{Family: syscall.AF_INET, Protocol: syscall.IPPROTO_TCP, ID: socketID{Cookie: anyCookie}}
	request.Header = syscall.NlMsghdr{Len: uint32(binary.Size(request)), Type: sockDiagByFamily, Flags: syscall.NLM_F_REQUEST}
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], uint16(local.Port))
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], uint16(remote.Port))
	copy(request.ID.LocalIP[:], local.IP.To4())
	copy(request.ID.RemoteIP[:], remote.IP.To4())
	buffer, err := binary.Append(make([]byte, 0, 1024), binary.NativeEndian, request)
	if err != nil {
		return 0, err
	}
	fd, err := syscall.Socket(syscall.AF_NETLINK, syscall.SOCK_DGRAM|syscall.SOCK_CLOEXEC, syscall.NETLINK_INET_DIAG)
	if err != nil {
		return 0, fmt.Errorf("sock_diag: %w", err)
	}
	defer syscall.Close(fd)
	if _, err := syscall.Write(fd, buffer); err != nil {
		return 0, fmt.Errorf("sock_diag: %w", err)
	}
	n, err := syscall.Read(fd, buffer[:cap(buffer)])
	if err != nil {
		return 0, fmt.Errorf("sock_diag: %w", err)
	}
	var reply diagReply
	if _, err := binary.Decode(buffer[:n], binary.NativeEndian, &reply); err != nil || reply.Header.Type != sockDiagByFamily || reply.Inode == 0 {
		return 0, errors.New("sock_diag knows of no such open socket")
	}
	return reply.Inode, nil
}
