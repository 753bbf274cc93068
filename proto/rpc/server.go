//go:build unix

package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/cloudwego/kitex/pkg/endpoint"
	"github.com/cloudwego/kitex/pkg/kerrors"
	"github.com/cloudwego/kitex/pkg/rpcinfo"
	"github.com/cloudwego/kitex/pkg/stats"
	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// frameTimeout is how long a peer may take over a frame that it has begun.
	frameTimeout = 30 * time.Second
	// stopTimeout is how long Close waits for replies to be written.
	stopTimeout = 2 * time.Second
)

// ServerConfig configures Serve.
type ServerConfig struct {
	// Logger gets handlers' panics. Nil means slog's default.
	Logger *slog.Logger
	// TLS, if set, is required of every connection.
	TLS *tls.Config
	// Authenticate, if set, is asked about each call before its payload is read.
	Authenticate func(Caller) (Permit, error)
	Limits       Limits
	// Observe, if set, is told of each call that has been answered. The code of a success is zero.
	Observe func(method string, took time.Duration, code errcode.Code)
}

// Server serves Kitex services on one listener.
type Server struct {
	listener *pollListener
	logger   *slog.Logger
	exit     chan error
	stopped  chan struct{} // closed when Kitex has returned
	runErr   error
	close    sync.Once

	// handlers is held for reading by each running handler, and guards closed.
	handlers sync.RWMutex
	closed   bool
	stopping context.Context
	stop     context.CancelFunc
}

// Serve serves what register adds, until Close. It owns ln, which must be a TCP listener.
//
// A handler's context ends when the server closes, and its error reaches the caller as an *errcode.Error.
func Serve(ln net.Listener, config ServerConfig, register func(server.Server) error) (*Server, error) {
	listener, err := newPollListener(ln)
	if err != nil {
		return nil, err
	}
	s := &Server{listener: listener, logger: config.Logger, exit: make(chan error), stopped: make(chan struct{})}
	if s.logger == nil {
		s.logger = slog.Default()
	}
	s.stopping, s.stop = context.WithCancel(context.Background())
	kitex := server.NewServer(
		server.WithListener(listener),
		server.WithCodec(newFrameCodec()),
		server.WithPayloadCodec(newPayloadCodec()),
		server.WithTracer(callTracer{}),
		server.WithStatsLevel(stats.LevelDisabled),
		server.WithMiddleware(s.guard),
		server.WithReadWriteTimeout(frameTimeout),
		server.WithExitWaitTime(stopTimeout),
		server.WithExitSignal(func() <-chan error { return s.exit }),
	)
	if err := register(kitex); err != nil {
		listener.release()
		return nil, err
	}
	go func() {
		defer close(s.stopped)
		s.runErr = kitex.Run()
	}()
	select {
	case <-listener.polled:
		return s, nil
	case <-s.stopped:
		listener.release()
		return nil, fmt.Errorf("serve on %s: %w", ln.Addr(), s.runErr)
	}
}

// Close ends the contexts of running handlers, waits for them, and closes the listener and connections.
func (s *Server) Close() error {
	s.close.Do(func() {
		s.stop()
		s.handlers.Lock()
		s.closed = true
		s.handlers.Unlock()
		close(s.exit)
		<-s.stopped
		s.listener.release()
	})
	if errors.Is(s.runErr, context.DeadlineExceeded) {
		return nil // a peer had not finished its frame or read its reply
	}
	return s.runErr
}

// callContext has the values of a call and the lifetime of the server.
type callContext struct {
	context.Context
	values context.Context
}

func (c callContext) Value(key any) any {
	if v := c.values.Value(key); v != nil {
		return v
	}
	return c.Context.Value(key)
}

// guard runs a handler, and turns its error into the failure that every method declares.
func (s *Server) guard(next endpoint.Endpoint) endpoint.Endpoint {
	return func(ctx context.Context, request, response any) error {
		err := s.handle(callContext{s.stopping, ctx}, next, request, response)
		result, ok := response.(interface{ SetFailure(*wire.Failure) })
		if err == nil || !ok {
			return err
		}
		var detailed *kerrors.DetailedError
		if errors.As(err, &detailed) {
			if detailed.Stack() != "" {
				s.logger.Error("a handler panicked", "method", rpcinfo.GetRPCInfo(ctx).Invocation().MethodName(),
					"error", err, "stack", detailed.Stack())
			}
			err = detailed.Unwrap()
		}
		if s.stopping.Err() != nil && errors.Is(err, context.Canceled) && errcode.Of(err) == errcode.Internal {
			err = errcode.New(errcode.OutcomeUnknown, "the server stopped during the call")
		}
		result.SetFailure(errcode.ToWire(err))
		return nil
	}
}

func (s *Server) handle(ctx context.Context, next endpoint.Endpoint, request, response any) error {
	s.handlers.RLock()
	defer s.handlers.RUnlock()
	if s.closed {
		return errcode.New(errcode.Stopping, "the server is stopping")
	}
	if args, ok := request.(interface{ IsSetReq() bool }); ok && !args.IsSetReq() {
		return errcode.New(errcode.InvalidArgument, "the call carries no request")
	}
	return next(ctx, request, response)
}
