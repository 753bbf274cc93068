package rpc

import (
	"fmt"
	"io"
	"net"
	"runtime/debug"
)

// gathered is an encoding that has its large fields by reference.
type gathered struct {
	scratch []byte // the encoding, less the large fields
	fields  []largeField
	few     [3][]byte // backs the pieces of most frames
}

type largeField struct {
	at   int // in scratch
	data []byte
}

// WriteDirect implements thrift.NocopyWriter. It only takes a note, because generated code goes back to
// fill in a list's length.
func (g *gathered) WriteDirect(field []byte, scratchLeft int) error {
	g.fields = append(g.fields, largeField{len(g.scratch) - scratchLeft, field})
	return nil
}

// pieces returns the encoding in order: stretches of scratch, with the large fields between them.
func (g *gathered) pieces() [][]byte {
	pieces, done := g.few[:0], 0
	if count := 2*len(g.fields) + 1; count > len(g.few) {
		pieces = make([][]byte, 0, count)
	}
	for _, field := range g.fields {
		pieces, done = append(pieces, g.scratch[done:field.at], field.data), field.at
	}
	return append(pieces, g.scratch[done:])
}

// writeTo is for Go's connections, of which TLS copies the fields.
func (g *gathered) writeTo(stream io.Writer) (err error) {
	defer surviveFault(debug.SetPanicOnFault(true), &err)
	pieces := net.Buffers(g.pieces())
	_, err = pieces.WriteTo(stream)
	return err
}

// surviveFault is deferred, with the result of debug.SetPanicOnFault(true), by Go code that reads a message's
// fields. They may be mapped from a file that has shrunk, or whose device fails.
func surviveFault(before bool, err *error) {
	debug.SetPanicOnFault(before)
	switch cause := recover().(type) {
	case nil:
	case interface {
		error
		Addr() uintptr
	}:
		*err = fmt.Errorf("cannot read a field of the message from its file: %w", cause)
	default:
		panic(cause)
	}
}
