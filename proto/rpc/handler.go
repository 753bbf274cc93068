package rpc

import "context"

// served is what the server keeps for one call. Only the call's goroutine touches it.
type served struct {
	frame []byte
	after []func()
}

type servedKey struct{}

func servedCall(ctx context.Context) *served {
	call, _ := ctx.Value(servedKey{}).(*served)
	return call
}

// AfterReply runs fn once the reply to the call of ctx is written or has failed. Large binary fields are
// written by reference, so this is when their buffers come free. Outside a call it does nothing.
func AfterReply(ctx context.Context, fn func()) {
	if call := servedCall(ctx); call != nil {
		call.after = append(call.after, fn)
	}
}

// Recycle promises that nothing refers to the request's binary fields once the reply is written, so that
// their memory can take another request.
func Recycle(ctx context.Context) {
	if call := servedCall(ctx); call != nil && call.frame != nil {
		frame := call.frame
		call.frame = nil
		AfterReply(ctx, func() { PutBuffer(frame) })
	}
}

// callTracer brackets each served call. It is the one hook that Kitex runs after writing the reply.
type callTracer struct{}

func (callTracer) Start(ctx context.Context) context.Context {
	return context.WithValue(ctx, servedKey{}, new(served))
}

func (callTracer) Finish(ctx context.Context) {
	if call := servedCall(ctx); call != nil {
		for _, fn := range call.after {
			fn()
		}
	}
}
