#!/usr/bin/env bash
# Runs `go mod tidy` on every module. Tidy ignores go.work and a committed `replace` would break
# `go install`, so each module is tidied through a copy of its go.mod that points at its siblings.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
prefix=github.com/perigeemq/perigee
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
modules=$("$root/scripts/modules.sh")
export GOWORK=off
for module in ${1:-$modules}; do
  cd "$root/$module"
  cp go.mod "$work/go.mod"
  cp go.sum "$work/go.sum" 2>/dev/null || : >"$work/go.sum"
  for sibling in $modules; do
    [ "$sibling" = "$module" ] && continue
    version=$(awk -v m="$prefix/$sibling" '$1 == m { print $2 }' "$root/go.work")
    [ -n "$version" ] && go mod edit -require "$prefix/$sibling@$version" -replace "$prefix/$sibling=$root/$sibling" "$work/go.mod"
  done
  go mod tidy -modfile "$work/go.mod"
  for sibling in $modules; do go mod edit -dropreplace "$prefix/$sibling" "$work/go.mod"; done
  cp "$work/go.mod" "$work/go.sum" .
done
