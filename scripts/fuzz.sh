#!/usr/bin/env bash
# Runs every fuzz target in turn, each for FUZZTIME.
set -euo pipefail
cd "$(dirname "$0")/.."
# The source of the last release, which the upgrade tests unpack into .bin, is no part of the workspace.
grep -r --exclude-dir=.bin --include='*_test.go' -o '^func Fuzz[A-Za-z0-9_]*' . | while IFS=: read -r file declaration; do
  target=${declaration#func }
  echo "$(dirname "$file") $target"
  go test -tags faults -run '^$' -fuzz "^$target\$" -fuzztime "${FUZZTIME:-10s}" "$(dirname "$file")" | tail -n 20 | grep -v '^fuzz: '
done
