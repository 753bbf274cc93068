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

	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/storelib/engine"
)

func (a *app) storeCommand() *cobra.Command {
	return noun("store", "Back up, restore and inspect brokers' data",
		a.storeBackupCommand(), a.storeRestoreCommand(), a.storeVerifyCommand(), a.storeDumpCommand())
}

type problemJSON struct {
	File     string `json:"file"`
	Position int64  `json:"position"`
	Index    uint64 `json:"index"`
	Derived  bool   `json:"derived"`
	Detail   string `json:"detail"`
}

type reportJSON struct {
	Dir        string        `json:"dir"`
	Cluster    string        `json:"cluster"`
	Group      string        `json:"broker_group"`
	Node       string        `json:"node"`
	CleanStop  bool          `json:"clean_stop"`
	FirstIndex uint64        `json:"first_index"`
	LastIndex  uint64        `json:"last_index"`
	Records    int64         `json:"records"`
	Bytes      int64         `json:"bytes"`
	Segments   int           `json:"segments"`
	Queues     int64         `json:"queues"`
	Problems   []problemJSON `json:"problems"`
}

func (a *app) storeVerifyCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "verify PATH",
		Short:   "Check a backup, or the data directory of a stopped broker",
		Long:    "Reads every record, queue entry, index block and checkpoint, and changes nothing. Exits 1 if anything is damaged. A torn tail is not damage.",
		Example: "  perigee store verify perigee-data/a-n1\n  perigee store verify a.backup",
		Args:    arguments(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if info, err := os.Stat(args[0]); err == nil && !info.IsDir() {
				return a.verifyBackup(cmd.Context(), args[0])
			}
			return a.verifyStore(cmd.Context(), args[0])
		},
	}
}

func (a *app) verifyStore(ctx context.Context, dir string) error {
	report, err := engine.Verify(ctx, dir)
	if err != nil {
		return explainStore(dir, err)
	}
	result := reportJSON{
		Dir: dir, Cluster: report.Identity.Cluster, Group: report.Identity.Group, Node: report.Identity.Node, CleanStop: report.Clean,
		FirstIndex: report.FirstIndex, LastIndex: report.LastIndex, Records: report.Records, Bytes: report.Bytes,
		Segments: len(report.Segments), Queues: report.Queues, Problems: []problemJSON{},
	}
	onlyDerived := true
	for _, p := range report.Problems {
		result.Problems = append(result.Problems, problemJSON{p.File, p.Position, p.Index, p.Derived, p.Detail})
		onlyDerived = onlyDerived && p.Derived
	}
	if a.json {
		err = a.printJSON(result)
	} else {
		err = a.printReport(result)
	}
	switch {
	case len(report.Problems) == 0:
		a.note("No damage found.")
		return err
	case onlyDerived:
		return fmt.Errorf("found %s, all in files that are derived from the log; delete those, and the broker makes them again", count(len(report.Problems), "problem"))
	}
	return fmt.Errorf("found %s; a broker with other replicas repairs its log from them, and a lone one needs a backup", count(len(report.Problems), "problem"))
}

func (a *app) printReport(r reportJSON) error {
	t := a.table()
	t.row("Broker:", fmt.Sprintf("%s/%s of cluster %s", r.Group, r.Node, r.Cluster))
	t.row("Stopped cleanly:", r.CleanStop)
	t.row("Log:", fmt.Sprintf("%s (%d to %d), %s in %s", count(r.Records, "record"), r.FirstIndex, r.LastIndex, units.Size(r.Bytes), count(r.Segments, "segment")))
	t.row("Queues:", r.Queues)
	if err := t.end(); err != nil || len(r.Problems) == 0 {
		return err
	}
	fmt.Fprintln(a.out)
	t = a.table("FILE", "POSITION", "DERIVED", "PROBLEM")
	for _, p := range r.Problems {
		t.row(p.File, p.Position, p.Derived, p.Detail)
	}
	return t.end()
}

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
	var withData bool
	cmd := &cobra.Command{
		Use:     "dump DIR",
		Short:   "List the records of the commit log",
		Long:    "Lists one record a line, and changes nothing. It steps over damaged records, and then exits 1.",
		Example: "  perigee store dump perigee-data/a-n1 --from 100 --to 120",
		Args:    arguments(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if withData && !a.json {
				return usagef("--data needs --json")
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
			return explainStore(args[0], err)
		},
	}
	cmd.Flags().Uint64Var(&from, "from", 0, "first `index` to list")
	cmd.Flags().Uint64Var(&to, "to", 0, "last `index` to list")
	cmd.Flags().BoolVar(&withData, "data", false, "with --json, add each record's bytes")
	return cmd
}

func explainStore(dir string, err error) error {
	if errors.Is(err, engine.ErrLocked) {
		return fmt.Errorf("%w; a data directory can be read only while the broker is stopped", err)
	}
	if errors.Is(err, engine.ErrNotFound) {
		if _, missing := os.Stat(filepath.Join(dir, shapeFile)); missing == nil {
			return fmt.Errorf("%s has a directory for each broker; name one, such as %s", dir, filepath.Join(dir, "a-n1"))
		}
		return fmt.Errorf("%s is not a broker's data directory; name the one in its dir setting", dir)
	}
	return err
}
