package report

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// Published is the file in a checkout that holds the results which its documents show.
const Published = "docs/benchmark.json"

// Documents returns the files of a checkout that show results, by path, as they are with these.
func (r Results) Documents(checkout fs.FS) (map[string]string, error) {
	text, err := r.JSON()
	if err != nil {
		return nil, err
	}
	// The documents show the figures as rounded for the file, so that they follow from it alone.
	if r, err = parse([]byte(text)); err != nil {
		return nil, err
	}
	files := map[string]string{Published: text, "docs/benchmark.svg": r.Chart()}
	for _, path := range []string{"README.md", "docs/performance.md"} {
		old, err := fs.ReadFile(checkout, path)
		if err != nil {
			return nil, err
		}
		if files[path], err = r.Fill(string(old)); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	return files, nil
}

// Publish writes the Documents of a checkout, and returns their paths in it. It refuses a burst that was cut short.
func (r Results) Publish(checkout string) (paths []string, err error) {
	for _, key := range r.keys() {
		if r.capped(key) {
			return nil, fmt.Errorf("%s with %s was capped in %s; measure it again without --cap", key.System, replicaCount(key.Replicas), key.Row)
		}
	}
	files, err := r.Documents(os.DirFS(checkout))
	for path, content := range files {
		err = errors.Join(err, os.WriteFile(filepath.Join(checkout, path), []byte(content), 0o644))
	}
	return slices.Sorted(maps.Keys(files)), err
}
