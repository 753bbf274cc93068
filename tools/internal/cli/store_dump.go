package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/storelib/engine"
)

type recordJSON struct {
	Index    uint64 `json:"index"`
	Term     uint64 `json:"term"`
	Time     string `json:"time"`
	Position int64  `json:"position"`
	Size     int    `json:"size"`
	Kind     string `json:"kind"`
	Command  uint8  `json:"command"`
	Data     []byte `json:"data_base64,omitempty"`
}

// recordKinds are the types of entry in a Raft log, by number.
var recordKinds = []string{"command", "no-op", "add-peer", "remove-peer", "barrier", "membership"}

var errDumpDone = errors.New("past the last record asked for")

func (a *app) storeDumpCommand() *cobra.Command {
	var from, to uint64
	var withData, archived bool
	cmd := &cobra.Command{
		Use:     "dump DIR",
		Short:   "List the records of the commit log, or the batches of the archive",
		Long:    "Lists one record a line, and changes nothing. It steps over damaged records, and then exits 1. What has left the log for the archive is listed by --archive.",
		Example: "  perigee store dump perigee-data/a-n1 --from 100 --to 120\n  perigee store dump perigee-data/a-n1 --archive",
		Args:    arguments(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if withData && !a.json {
				return usagef("--data needs --json")
			}
			if archived {
				if from > 0 || to > 0 {
					return usagef("--from and --to count records of the log, so they do not go with --archive")
				}
				return explainStore(args[0], a.dumpArchive(cmd.Context(), args[0], withData))
			}
			// The columns have fixed widths, because a log is too long to measure first.
			const columns = "%-10v  %-5v  %-24v  %-13v  %-9v  %-10v  %v\n"
			headed := a.json
			err := engine.Dump(args[0], func(h engine.Header, position int64, data []byte) error {
				switch {
				case cmd.Context().Err() != nil:
					return cmd.Context().Err()
				case h.Index < from:
					return nil
				case h.Index > cmp.Or(to, math.MaxUint64):
					return errDumpDone
				case !headed:
					headed = true
					fmt.Fprintf(a.out, columns, "INDEX", "TERM", "TIME", "POSITION", "SIZE", "KIND", "COMMAND")
				}
				r := recordJSON{h.Index, h.Term, formatTime(time.UnixMilli(h.Time)), position, len(data), strconv.Itoa(int(h.Kind)), h.Command, nil}
				if int(h.Kind) < len(recordKinds) {
					r.Kind = recordKinds[h.Kind]
				}
				if withData {
					r.Data = data
				}
				if a.json {
					return a.printJSON(r)
				}
				_, err := fmt.Fprintf(a.out, columns, r.Index, r.Term, r.Time, r.Position, r.Size, r.Kind, r.Command)
				return err
			})
			if errors.Is(err, errDumpDone) {
				return nil
			}
			if files, _ := os.ReadDir(filepath.Join(args[0], "archive")); len(files) > 0 && from == 0 {
				a.note("Earlier messages are in the archive; --archive lists them.")
			}
			return explainStore(args[0], err)
		},
	}
	cmd.Flags().Uint64Var(&from, "from", 0, "first `index` to list")
	cmd.Flags().Uint64Var(&to, "to", 0, "last `index` to list")
	cmd.Flags().BoolVar(&withData, "data", false, "with --json, add each record's bytes")
	cmd.Flags().BoolVar(&archived, "archive", false, "list the batches in the archive's local objects instead")
	return cmd
}

type archivedBatchJSON struct {
	Object   string `json:"object"`
	Topic    string `json:"topic"`
	Queue    uint32 `json:"queue"`
	Offset   uint64 `json:"offset"`
	Messages uint32 `json:"messages"`
	Time     string `json:"time"`
	Size     int    `json:"size"`
	Data     []byte `json:"data_base64,omitempty"`
}

func (a *app) dumpArchive(ctx context.Context, dir string, withData bool) error {
	const columns = "%-16v  %-24v  %-9v  %-8v  %-12v  %-5v  %v\n"
	listed := false
	err := engine.DumpObjects(dir, func(id engine.ObjectID, at engine.Located, data []byte) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		b := archivedBatchJSON{id.String(), at.Topic, at.Queue, at.Offset, at.Count, formatTime(time.UnixMilli(at.Time)), len(data), nil}
		if withData {
			b.Data = data
		}
		if !listed && !a.json {
			fmt.Fprintf(a.out, columns, "OBJECT", "TIME", "SIZE", "MESSAGES", "OFFSET", "QUEUE", "TOPIC")
		}
		if listed = true; a.json {
			return a.printJSON(b)
		}
		_, err := fmt.Fprintf(a.out, columns, b.Object, b.Time, b.Size, b.Messages, b.Offset, b.Queue, b.Topic)
		return err
	})
	if err == nil && !listed {
		a.note("The directory holds no object of the archive.")
	}
	return err
}
