package grpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/proto/errcode"
)

// coded is an error with a code that says more to RocketMQ's clients than its cause's would.
type coded struct {
	error
	code grpcwire.Code
}

func (e coded) Unwrap() error { return e.error }

// As gives an error a code. It returns nil for nil.
func As(code grpcwire.Code, err error) error {
	if err == nil {
		return nil
	}
	return coded{err, code}
}

// Illegal returns an error in a request.
func Illegal(code grpcwire.Code, format string, args ...any) error {
	return coded{errcode.New(errcode.InvalidArgument, format, args...), code}
}

var success = &grpcwire.Status{Code: grpcwire.Code_OK, Message: "OK"}

// StatusOf takes nil too. Nobody may change its result.
func StatusOf(err error) *grpcwire.Status {
	if err == nil {
		return success
	}
	return &grpcwire.Status{Code: codeOf(err), Message: strings.ToValidUTF8(fmt.Sprintf("%.1000v", err), "?")}
}

func codeOf(err error) grpcwire.Code {
	if e, ok := errors.AsType[coded](err); ok {
		return e.code
	}
	if errors.Is(err, errcode.OutcomeUnknown) {
		return grpcwire.Code_PROXY_TIMEOUT
	}
	switch errcode.Of(err) {
	case errcode.InvalidArgument, errcode.MalformedBatch, errcode.GroupConflict, errcode.AlreadyDecided:
		return grpcwire.Code_BAD_REQUEST
	case errcode.TooLarge:
		return grpcwire.Code_MESSAGE_BODY_TOO_LARGE
	case errcode.Unauthenticated:
		return grpcwire.Code_UNAUTHORIZED
	case errcode.Forbidden, errcode.TopicPaused:
		return grpcwire.Code_FORBIDDEN
	case errcode.TopicNotFound:
		return grpcwire.Code_TOPIC_NOT_FOUND
	case errcode.GroupNotFound:
		return grpcwire.Code_CONSUMER_GROUP_NOT_FOUND
	case errcode.BadFilter:
		return grpcwire.Code_ILLEGAL_FILTER_EXPRESSION
	case errcode.LeaseLost:
		return grpcwire.Code_INVALID_RECEIPT_HANDLE
	case errcode.Busy, errcode.LimitReached:
		return grpcwire.Code_TOO_MANY_REQUESTS
	case errcode.Unsupported:
		return grpcwire.Code_UNSUPPORTED
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded): // and nothing was done, as when a quota holds a send back
		return grpcwire.Code_TOO_MANY_REQUESTS
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return grpcwire.Code_BAD_REQUEST
	}
	return grpcwire.Code_INTERNAL_SERVER_ERROR
}
