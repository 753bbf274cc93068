// Package engine stores one replica: a commit log, and the consume queues and key index derived
// from it. It knows no message format and no consensus protocol.
//
// # Usage
//
// An appender adds records to the log with [Engine.Append]. Once a record is final (committed, for a
// replicated log), an applier reads it with [Engine.View] and files the batches inside it with
// [Queue.Append]. The applier calls [Engine.Checkpoint] before the first record of each segment and
// now and then besides. After [Open], the queues and the index are as they were at the checkpoint
// that [Engine.Recovered] names, and the applier goes on from the record after it.
//
// # Concurrency
//
// The appender's calls are Append and Truncate. The applier's are Queue.Append, DropTopic,
// Checkpoint, RaiseFormat and Install. Each role makes one call at a time, and the two may run at once.
// Everything else is safe from any goroutine. A read that overlaps Truncate, Trim, Install or Close
// returns good data or an error.
//
// docs/format/data-directory.md in the repository describes the files and what Open does with them.
package engine
