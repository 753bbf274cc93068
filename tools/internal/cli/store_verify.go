package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/storelib/engine"
)

type problemJSON struct {
	File     string `json:"file"`
	Position int64  `json:"position"`
	Index    uint64 `json:"index"`
	Derived  bool   `json:"derived"`
	Detail   string `json:"detail"`
}

type reportJSON struct {
	Dir        string            `json:"dir"`
	Cluster    string            `json:"cluster"`
	Group      string            `json:"broker_group"`
	Node       string            `json:"node"`
	CleanStop  bool              `json:"clean_stop"`
	FirstIndex uint64            `json:"first_index"`
	LastIndex  uint64            `json:"last_index"`
	Records    int64             `json:"records"`
	Bytes      int64             `json:"bytes"`
	Segments   int               `json:"segments"`
	Queues     int64             `json:"queues"`
	Archive    archiveReportJSON `json:"archive"`
	Problems   []problemJSON     `json:"problems"`
}

type archiveReportJSON struct {
	Checked       int64        `json:"checked_objects"`
	CheckedBytes  int64        `json:"checked_bytes"`
	Unbuilt       int64        `json:"unbuilt_objects"`
	InBucket      []objectJSON `json:"in_bucket"`
	BucketChecked bool         `json:"bucket_checked"`
	Absent        []objectJSON `json:"absent"`
}

type objectJSON struct {
	ID    string `json:"id"`
	Size  int64  `json:"size"`
	Place string `json:"place,omitempty"`
}

func objectsJSON(objects []engine.Object) []objectJSON {
	list := []objectJSON{}
	for _, o := range objects {
		list = append(list, objectJSON{o.ID.String(), o.Size, o.Place})
	}
	return list
}

func (a *app) storeVerifyCommand() *cobra.Command {
	var local bool
	var now broker.Config
	cmd := &cobra.Command{
		Use:     "verify PATH",
		Short:   "Check a backup, or the data directory of a stopped broker",
		Long:    "Reads every record, queue entry, index block, checkpoint and object of the archive, and changes nothing. Objects in a bucket are downloaded, with AWS's usual credentials. Exits 1 if anything is damaged. A torn tail is not damage.",
		Example: "  perigee store verify perigee-data/a-n1\n  perigee store verify a.backup",
		Args:    arguments(),
		RunE: func(cmd *cobra.Command, args []string) error {
			if info, err := os.Stat(args[0]); err == nil && !info.IsDir() {
				return a.verifyBackup(cmd.Context(), args[0])
			}
			return a.verifyStore(cmd.Context(), args[0], local, now)
		},
	}
	cmd.Flags().BoolVar(&local, "local", false, "leave out the objects that are in a bucket")
	cmd.Flags().StringVar(&now.Archive, "archive", "", "the broker's archive `setting`, if its bucket has got another endpoint")
	cmd.Flags().StringVar(&now.ArchiveEndpoint, "archive-endpoint", "", "that endpoint's `URL` (default AWS's)")
	mayBeEmpty(cmd.Flags(), "archive", "archive-endpoint")
	return cmd
}

func (a *app) verifyStore(ctx context.Context, dir string, local bool, now broker.Config) error {
	report, err := engine.Verify(ctx, dir)
	if err != nil {
		return explainStore(dir, err)
	}
	result := reportJSON{
		Dir: dir, Cluster: report.Identity.Cluster, Group: report.Identity.Group, Node: report.Identity.Node, CleanStop: report.Clean,
		FirstIndex: report.FirstIndex, LastIndex: report.LastIndex, Records: report.Records, Bytes: report.Bytes,
		Segments: len(report.Segments), Queues: report.Queues, Problems: []problemJSON{},
		Archive: archiveReportJSON{report.Objects, report.ObjectBytes, report.Unbuilt, objectsJSON(report.Placed), false, objectsJSON(report.Absent)},
	}
	onlyDerived := true
	for _, p := range report.Problems {
		result.Problems = append(result.Problems, problemJSON{p.File, p.Position, p.Index, p.Derived, p.Detail})
		onlyDerived = onlyDerived && p.Derived
	}
	var unchecked error
	if !local {
		unchecked = broker.VerifyUploaded(ctx, now, report.Placed, func(o engine.Object, damage error) {
			result.Problems = append(result.Problems, problemJSON{File: o.ID.String(), Detail: damage.Error()})
		})
		result.Archive.BucketChecked = unchecked == nil
	}
	if a.json {
		err = a.printJSON(result)
	} else {
		err = a.printReport(result)
	}
	switch {
	case unchecked != nil:
		return fmt.Errorf("the objects in a bucket were not all checked: %w; --local leaves them out", unchecked)
	case len(result.Problems) > len(report.Problems):
		return fmt.Errorf("found %s; an object in a bucket has no other copy, so put it back, restore a backup or purge its topic", count(len(result.Problems), "problem"))
	case len(report.Problems) == 0:
		a.note("No damage found.")
		return err
	case onlyDerived:
		return fmt.Errorf("found %s, all in files that are derived from the log; delete those, and the broker makes them again", count(len(report.Problems), "problem"))
	}
	return fmt.Errorf("found %s; a broker with other replicas repairs its log and its archive from them, and a lone one needs a backup", count(len(report.Problems), "problem"))
}

func (a *app) printReport(r reportJSON) error {
	t := a.table()
	t.row("Broker:", fmt.Sprintf("%s/%s of cluster %s", r.Group, r.Node, r.Cluster))
	t.row("Stopped cleanly:", r.CleanStop)
	t.row("Log:", fmt.Sprintf("%s (%d to %d), %s in %s", count(r.Records, "record"), r.FirstIndex, r.LastIndex, units.Size(r.Bytes), count(r.Segments, "segment")))
	t.row("Queues:", r.Queues)
	if r.Archive.Checked > 0 {
		t.row("Archive:", fmt.Sprintf("%s, %s", count(r.Archive.Checked, "object"), units.Size(r.Archive.CheckedBytes)))
	}
	if r.Archive.Unbuilt > 0 {
		t.row("Still to be built:", count(r.Archive.Unbuilt, "object"))
	}
	if placed := r.Archive.InBucket; len(placed) > 0 && r.Archive.BucketChecked {
		t.row("In a bucket:", describeObjects(placed))
	} else if len(placed) > 0 {
		t.row("In a bucket:", describeObjects(placed)+"; not checked")
	}
	if absent := r.Archive.Absent; len(absent) > 0 {
		t.row("Without a file:", describeObjects(absent)+"; the last records may have done away with them, so check again after a clean stop")
	}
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

// describeObjects names the first and the last of a list that is not empty. --json has them all.
func describeObjects(objects []objectJSON) string {
	var size int64
	for _, o := range objects {
		size += o.Size
	}
	ids := objects[0].ID
	if len(objects) > 1 {
		ids += " to " + objects[len(objects)-1].ID
	}
	return fmt.Sprintf("%s (%s), %s", count(len(objects), "object"), ids, units.Size(size))
}
