#!/usr/bin/env bash
# Prints the version of this tree. It is the one in go.work only at that release's tag with nothing changed.
# Elsewhere it has +COMMIT, and .dirty after a change; outside git, +source.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(awk '$1 == "github.com/perigeemq/perigee/tools" { print $2 }' go.work)
if [ ! -e .git ] || ! commit=$(git rev-parse -q --verify HEAD 2>/dev/null); then
  echo "$version+source"
elif [ -n "$(git status --porcelain)" ]; then
  echo "$version+${commit:0:12}.dirty"
elif [ "$(git rev-parse -q --verify "refs/tags/tools/$version^{commit}")" = "$commit" ]; then
  echo "$version"
else
  echo "$version+${commit:0:12}"
fi
