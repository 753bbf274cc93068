//go:build !linux

package outside

import (
	"context"
	"errors"
)

var errNoNamespaces = errors.New("only Linux has them")

func rerun(context.Context, func() []string) error { return errNoNamespaces }

func raiseLoopback() error { return errNoNamespaces }
