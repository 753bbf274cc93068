//go:build !linux

package links

import (
	"errors"
	"net"
)

func socketInode(_, _ *net.TCPAddr) (uint32, error) { return 0, errors.ErrUnsupported }
