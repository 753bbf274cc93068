//go:build !unix

package rpc

import "net"

// Netpoll has only stubs here, so connections stay Go's.

func startPolling() error { return nil }

func pollAccepted(socket *net.TCPConn) (net.Conn, error) { return socket, nil }

func pollDialled(socket *net.TCPConn) (carrier, error) { return newGoCarrier(socket, socket), nil }
