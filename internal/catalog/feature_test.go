package catalog_test

import (
	"errors"
	"testing"

	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

func TestFeatureVersionIsKeptAndPassedOn(t *testing.T) {
	var c catalog.Catalog
	apply := func(v feature.Version) error {
		_, err := c.Apply(&wire.CatalogDelta{ClusterID: 7, Base: c.Version(), Version: c.Version() + 1, FeatureVersion: catalog.FeatureField(v)})
		return err
	}
	if err := apply(feature.Released); err != nil || c.Since(0).IsSetFeatureVersion() {
		t.Fatalf("before the raise the catalog is %v (%v)", c.Since(0), err)
	}
	if err := errors.Join(apply(feature.Highest), apply(feature.Released)); err != nil || catalog.FeatureOf(c.Since(2)) != feature.Highest {
		t.Fatalf("after the raise the catalog is %v (%v)", c.Since(2), err)
	}
	if err := apply(feature.Highest + 1); !errors.Is(err, errcode.Unsupported) || c.Version() != 3 {
		t.Fatalf("a later feature version gave %v, and catalog version %d", err, c.Version())
	}
}
