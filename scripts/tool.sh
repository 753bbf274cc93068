#!/usr/bin/env bash
# Prints the path of a pinned tool, building it first if need be. Each tool has its own module under
# scripts/, which keeps its dependencies out of the modules that users import.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
module=$root/scripts/$1
binary=$root/.bin/$1
if [ ! -x "$binary" ] || [ "$module/go.mod" -nt "$binary" ]; then
  (cd "$module" && GOWORK=off go build -o "$binary" "$(awk '$1 == "tool" { print $2 }' go.mod)") >&2
  touch "$binary"
fi
echo "$binary"
