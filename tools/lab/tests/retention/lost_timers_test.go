package retention_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

// problems returns those of the cluster, or why they are unknown, as while no broker has registered yet.
func (b *bed) problems() string {
	status, err := b.Operator.ClusterStatus(b.Ctx)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(status.Problems)
}

// objectsOf returns the names of the whole objects of a broker.
func objectsOf(b *bed, dir string) (names []string) {
	for _, path := range fixture.Get(filepath.Glob(filepath.Join(dir, "archive", "*")))(b) {
		if strings.Count(filepath.Base(path), ".") == 1 {
			names = append(names, filepath.Base(path))
		}
	}
	return names
}

func TestTimersThatEveryReplicaHasLostHoldUpNoOthersAndGoWithTheirTopic(t *testing.T) {
	t.Parallel()
	b := newBed(t, perigeetest.Config{Replicas: 3})
	b.Create("kept", 1)
	b.Create("doomed", 1)
	nextMonth := time.Now().AddDate(0, 1, 0)
	// archive has the parked messages so far put in an object, and returns its name.
	archive := func() string {
		known := objectsOf(b, b.Leader("a").Dir())
		b.Create("waste", 1)
		b.fill("waste", 8, 256<<10)
		b.Must(b.Operator.DeleteTopic(b.Ctx, "waste"))
		for _, n := range b.Nodes("a") {
			b.Until("the replica has another object", func() bool { return len(objectsOf(b, n.Dir())) > len(known) })
		}
		return slices.DeleteFunc(objectsOf(b, b.Leader("a").Dir()), func(name string) bool { return slices.Contains(known, name) })[0]
	}
	earlier := fixture.Get(b.Producer.SendAt(b.Ctx, &perigee.Message{Topic: "kept"}, nextMonth))(t)
	archive()
	gone := fixture.Get(b.Producer.SendAt(b.Ctx, &perigee.Message{Topic: "doomed"}, nextMonth))(t)
	lost := archive()

	b.StopGroup("a")
	for _, n := range b.Nodes("a") {
		b.Must(os.Remove(filepath.Join(n.Dir(), "archive", lost)))
	}
	b.StartGroup("a")
	b.Eventually(func() error {
		if got := b.problems(); !strings.Contains(got, "no replica has a good copy") || !strings.Contains(got, "`perigee topic delete` for their topics (doomed)") {
			return fmt.Errorf("the problems are %s", got)
		}
		return nil
	})
	for _, topic := range []string{"kept", "doomed"} {
		fixture.Get(b.Producer.SendAt(b.Ctx, &perigee.Message{Topic: topic, Key: "soon"}, time.Now().Add(100*time.Millisecond)))(t)
		if got := b.readAs("g", topic, 1); got[0].Key != "soon" {
			t.Errorf("topic %s got %+v", topic, got)
		}
	}

	b.Must(b.Operator.DeleteTopic(b.Ctx, "doomed"))
	b.Eventually(func() error {
		if got := b.problems(); got != "[]" {
			return fmt.Errorf("with timer %v given up, the problems are %s", gone, got)
		}
		return nil
	})
	b.Must(b.Producer.CancelTimer(b.Ctx, earlier))
}
