package schedule

import (
	"context"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/schedule/parked"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// CancelTimer implements the RPC.
func (s *Service) CancelTimer(ctx context.Context, req *wire.CancelTimerRequest) (*wire.Empty, error) {
	fate, err := s.decideOne(ctx, req.ClusterID, req.ID, parked.Withdraw, parked.Timer)
	switch {
	case err != nil:
		return nil, err
	case fate == parked.Withdrawn:
		return &wire.Empty{}, nil
	case fate == parked.Gone:
		return nil, errcode.New(errcode.AlreadyDecided, "the timer has already fired (or was cancelled long ago, or its topic was deleted)")
	}
	return nil, errcode.New(errcode.MessageNotFound, "broker group %s has no such timer", s.Topics.Group())
}

// EndTransaction implements the RPC.
func (s *Service) EndTransaction(ctx context.Context, req *wire.EndTransactionRequest) (*wire.Empty, error) {
	action := actionOf(req.Commit)
	fate, err := s.decideOne(ctx, req.ClusterID, req.ID, action, parked.Half, parked.Abandoned)
	if err == nil {
		err = transactionError(action, fate)
	}
	return &wire.Empty{}, err
}

func actionOf(deliver bool) parked.Action {
	if deliver {
		return parked.Deliver
	}
	return parked.Withdraw
}

func achieved(action parked.Action, fate parked.Fate) bool {
	return action == parked.Deliver && fate == parked.Delivered || action == parked.Withdraw && fate == parked.Withdrawn
}

func transactionError(action parked.Action, fate parked.Fate) error {
	switch {
	case achieved(action, fate):
		return nil
	case fate == parked.Delivered:
		return errcode.New(errcode.AlreadyDecided, "the transaction has already been committed")
	case fate == parked.Withdrawn:
		return errcode.New(errcode.AlreadyDecided, "the transaction has already been rolled back")
	}
	return errcode.New(errcode.MessageNotFound, "no such transaction is open; it may have been decided too long ago, have expired, or have been deleted with its topic")
}

func (s *Service) decideOne(ctx context.Context, clusterID int32, id *wire.ParkedID, action parked.Action, kinds ...parked.Kind) (parked.Fate, error) {
	term, err := s.Reader.Leading(clusterID)
	if err != nil {
		return 0, err
	}
	if id == nil {
		return 0, errcode.New(errcode.InvalidArgument, "the request has no id")
	}
	outcomes, err := s.decide(ctx, term, []*wire.ParkedID{id}, action, func(l *parked.Label) bool { return slices.Contains(kinds, l.Kind) })
	if err != nil {
		return 0, err
	}
	return outcomes[0].fate, outcomes[0].err
}

// outcome is the fate of one message, which is never Pending, or why it could not be settled.
type outcome struct {
	fate parked.Fate
	err  error
}

// decide takes an action on each id that is still pending, and returns what has become of each, by this call
// or an earlier one. An id whose label is not meant counts as Unknown.
func (s *Service) decide(ctx context.Context, term uint64, ids []*wire.ParkedID, action parked.Action, meant func(*parked.Label) bool) ([]outcome, error) {
	if slices.ContainsFunc(ids, func(id *wire.ParkedID) bool { return uint64(id.Epoch) > term }) {
		// Either a later leader gave it out, or nobody did.
		if err := s.proveLeading(ctx, term); err != nil {
			return nil, err
		}
	}
	outcomes := make([]outcome, len(ids))
	for i := range outcomes {
		outcomes[i].fate = parked.Pending
	}
	for {
		p, planned := s.newPlan(), make(map[int64]bool)
		for i, id := range ids {
			o := &outcomes[i]
			if o.fate != parked.Pending || o.err != nil {
				continue
			}
			if o.fate = s.Store.Fate(id); o.fate != parked.Pending || planned[id.Number] {
				continue
			}
			r, err := s.Store.ReadIf(uint64(id.Number), func(l *parked.Label) bool { return action == parked.Deliver && meant(l) })
			if err == nil && !meant(&r.Label) {
				o.fate = parked.Unknown
				continue
			}
			if err == nil {
				err = p.add(action, uint64(id.Number), &r, 0)
			}
			if err != nil && s.Store.IsPending(uint64(id.Number)) {
				o.err = s.Reader.Explain(err)
				continue
			}
			if planned[id.Number] = true; p.full() {
				break
			}
		}
		if len(planned) == 0 {
			return outcomes, nil
		}
		if err := p.commit(ctx, term); err != nil {
			return nil, err
		}
	}
}
