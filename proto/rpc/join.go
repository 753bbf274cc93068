package rpc

import (
	"context"
	"slices"
	"unsafe"
)

// minJoined is well above the size from which generated code passes a field by reference.
const minJoined = 8 << 10

// standIn lends its length to a joined field. It is never read or written, and so takes no memory.
var standIn [MaxFrame]byte

type joinedKey struct{}

// Join makes one binary field of a request out of parts, which go to the socket without being copied together.
// The field is only good for a Call with the returned context, and a request can have only one.
func Join(ctx context.Context, parts [][]byte) (context.Context, []byte) {
	if len(parts) == 1 {
		return ctx, parts[0]
	}
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size < minJoined || size > MaxFrame {
		return ctx, slices.Concat(parts...)
	}
	return context.WithValue(ctx, joinedKey{}, parts), standIn[:size]
}

// expand puts in the place of a joined field its parts, which ctx has.
func (g *gathered) expand(ctx context.Context) {
	for i, field := range g.fields {
		if unsafe.SliceData(field.data) != &standIn[0] {
			continue
		}
		parts := ctx.Value(joinedKey{}).([][]byte)
		fields := make([]largeField, len(parts))
		for j, part := range parts {
			fields[j] = largeField{field.at, part}
		}
		g.fields = slices.Replace(g.fields, i, i+1, fields...)
		return
	}
}
