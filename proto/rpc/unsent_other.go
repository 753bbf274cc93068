//go:build !linux

package rpc

import "net"

func limitUnsent(net.Conn) {}
