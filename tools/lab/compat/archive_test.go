package compat_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func pack(t *testing.T, dir string) []byte {
	t.Helper()
	var packed bytes.Buffer
	zipped := get(gzip.NewWriterLevel(&packed, gzip.BestCompression))(t)
	archive := tar.NewWriter(zipped)
	// AddFS would record the owner's name.
	must(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content := get(os.ReadFile(filepath.Join(dir, name)))(t)
		must(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o600, Size: int64(len(content))}))
		_, err = archive.Write(content)
		return err
	}))
	must(t, errors.Join(archive.Close(), zipped.Close()))
	return packed.Bytes()
}

// unpack returns a new directory with a fixture's files.
func unpack(t *testing.T, fixture string) string {
	t.Helper()
	dir := t.TempDir()
	archive := tar.NewReader(get(gzip.NewReader(bytes.NewReader(get(os.ReadFile(filepath.Join(fixture, archiveName)))(t))))(t))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return dir
		}
		must(t, err)
		path := filepath.Join(dir, get(filepath.Localize(header.Name))(t))
		must(t, os.MkdirAll(filepath.Dir(path), 0o700))
		must(t, os.WriteFile(path, get(io.ReadAll(archive))(t), 0o600))
	}
}
