// Package replication keeps a broker group's commit logs equal with Raft, and drives a [Machine]
// with the entries that commit. docs/replication.md explains the design, docs/format/raft.md the bytes.
//
// # Following an entry
//
// [Node.Propose] queues it (reign.go). Raft's main loop appends it to the engine (logstore.go). One
// goroutine per follower sends it from the log (outbound.go, transport.go), which the follower checks and
// appends (follow.go). Once it commits, the applier reads it in place and answers the proposer
// (applier.go). The library handles headers only, never a payload. Small entries skip some of
// its hand-offs (shortcut.go).
//
// # Lifetimes
//
// A replica lasts from Start to Close. It runs one instance of the library at a time, and replaces it
// whenever the log must change behind the library's back. An instance that wins an election has a
// reign, which lasts for that term.
//
// The library's futures are never waited on, because some never resolve after a shutdown. Outcomes
// are read from the log instead.
//
// # Lock order
//
// replica.followMu, applier.mu, gate.mu, replica.viewMu, then the leaves: reign.mu, ballot.mu,
// directory.mu and peer.mu.
package replication
