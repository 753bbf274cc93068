package replication

import (
	"context"
	"errors"

	"github.com/perigeemq/perigee/storelib/engine"
)

// This file fixes the signatures so that dependent code compiles. Nothing in it works yet.

type Node[R any] struct{}

var errTODO = errors.ErrUnsupported

func Start[R any](c Config, m Machine[R]) (*Node[R], error)                       { return nil, errTODO }
func (n *Node[R]) Propose(ctx context.Context, p Proposal) (r R, err error)       { return r, errTODO }
func (n *Node[R]) Leading() (term uint64, err error)                              { return 0, errTODO }
func (n *Node[R]) Changed() <-chan struct{}                                       { return nil }
func (n *Node[R]) Status() Status                                                 { return Status{} }
func (n *Node[R]) AddReplica(ctx context.Context, node, peerAddress string) error { return errTODO }
func (n *Node[R]) RemoveReplica(ctx context.Context, node string) error           { return errTODO }
func (n *Node[R]) TransferLeadership(ctx context.Context, node string) error      { return errTODO }
func (n *Node[R]) ForceRecover(ctx context.Context) error                         { return errTODO }
func (n *Node[R]) TrimLimit() uint64                                              { return 0 }
func (n *Node[R]) Damaged(d *engine.DamageError)                                  {}
func (n *Node[R]) Failed() <-chan struct{}                                        { return nil }
func (n *Node[R]) Err() error                                                     { return errTODO }
func (n *Node[R]) Handover(ctx context.Context)                                   {}
func (n *Node[R]) Close() error                                                   { return errTODO }
