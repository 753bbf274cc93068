package replication

import (
	"errors"
	"fmt"
	"sync"

	"github.com/perigeemq/perigee/storelib/engine"
)

const ballotName = "raft"

// vote is what a replica must never forget. A zero term means that it has yet to learn it.
type vote struct {
	lineage  uint64 // see newLineage
	term     uint64
	votedIn  uint64 // the term of the last vote
	votedFor string
}

// ballot keeps the vote on disk. What it returns has always been synced.
type ballot struct {
	store *engine.Engine
	mu    sync.Mutex // not held while writing: there is one writer at a time, and probes must not wait
	vote  vote
}

func openBallot(store *engine.Engine) (*ballot, error) {
	b := &ballot{store: store}
	data, err := store.ReadMeta(ballotName)
	if errors.Is(err, engine.ErrNotFound) {
		return b, nil
	}
	if err == nil {
		b.vote, err = decodeVote(data)
	}
	return b, err
}

func (b *ballot) get() vote {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.vote
}

func (b *ballot) set(v vote) error {
	if v == b.get() {
		return nil
	}
	if err := b.store.WriteMeta(ballotName, v.encode()); err != nil {
		return fmt.Errorf("save the term and vote: %w", err)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.vote = v
	return nil
}

// The library's keys.
const (
	keyTerm    = "CurrentTerm"
	keyVotedIn = "LastVoteTerm"
)

// stableStore is the ballot as one instance sees it.
type stableStore struct {
	*instance
	// votingIn waits for its candidate. Written alone, a crash could pair it with an earlier one.
	votingIn uint64
}

func (s *stableStore) GetUint64(key []byte) (uint64, error) {
	if string(key) == keyTerm {
		return s.ballot.get().term, nil
	}
	return s.ballot.get().votedIn, nil
}

// SetUint64 never fails, because the library would panic. If the term cannot be saved, the instance
// is silenced before it can act on it.
func (s *stableStore) SetUint64(key []byte, value uint64) error {
	if string(key) == keyVotedIn {
		s.votingIn = value
		return nil
	}
	v := s.ballot.get()
	v.term = value
	_ = s.save(v)
	return nil
}

func (s *stableStore) Get([]byte) ([]byte, error) {
	if v := s.ballot.get(); v.votedIn > 0 {
		return []byte(v.votedFor), nil
	}
	return nil, nil
}

func (s *stableStore) Set(_, candidate []byte) error {
	v := s.ballot.get()
	v.votedIn, v.votedFor = s.votingIn, string(candidate)
	if v.votedFor != s.config.Node {
		return s.save(v)
	}
	// An only voter asks nobody, so the transport cannot stop it.
	if s.outdated() {
		return errors.New("the log's membership is out of date")
	}
	defer s.campaigning.mark() // the campaign gets its full time, however slow the disk was
	return s.save(v)
}

func (s *stableStore) save(v vote) error {
	if err := s.ctx.Err(); err != nil {
		return err
	}
	s.disk.writing.mark()
	defer s.disk.writing.clear()
	err := s.ballot.set(v)
	if err != nil {
		s.abandon(err)
	}
	return err
}
