#!/usr/bin/env bash
# `release.sh VERSION` releases every module but storelib, and `release.sh storelib VERSION` storelib alone.
# It writes the version into go.work and the go.mod files, commits, and tags DIR/VERSION. It pushes nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=github.com/perigeemq/perigee
fail() {
  echo "release.sh: $*" >&2
  exit 1
}
version_of() { awk -v m="$prefix/$1" '$1 == m { print $2 }' go.work; }
tagged() { git rev-parse -q --verify "refs/tags/$1" >/dev/null; }

modules=()
if [ $# -eq 2 ] && [ "$1" = storelib ]; then
  modules=(storelib)
  shift
elif [ $# -eq 1 ]; then
  for module in $(scripts/modules.sh); do
    if [ "$module" != storelib ] && [ -n "$(version_of "$module")" ]; then modules+=("$module"); fi
  done
else
  fail "usage: release.sh [storelib] VERSION"
fi
version=$1 current=$(version_of "${modules[0]}")

# From v2 on, Go wants the major version in a module's path.
[[ $version =~ ^v[01](\.(0|[1-9][0-9]*)){2}$ ]] || fail "'$version' is not a version such as v0.2.0 or v1.0.3"
[ "$(printf '%s\n' "$current" "$version" | sort -V | tail -n 1)" = "$version" ] || fail "$version is older than $current"
[ -z "$(git status --porcelain)" ] || fail "commit or stash your changes first"
for module in "${modules[@]}"; do
  ! tagged "$module/$version" || fail "$module/$version is released already"
done
if [ "${modules[0]}" != storelib ]; then
  # A checkout builds with storelib as it stands, but `go install` with storelib as it was tagged.
  store=storelib/$(version_of storelib)
  { tagged "$store" && git diff --quiet "refs/tags/$store" HEAD -- storelib; } ||
    fail "storelib is not what the tag $store holds; run 'release.sh storelib VERSION' first"
fi

for module in "${modules[@]}"; do
  edit="s|^\(.*[[:space:]]$prefix/$module\) v[0-9.]*|\1 $version|"
  for file in go.work $(scripts/modules.sh | sed 's|$|/go.mod|'); do
    edited=$(sed "$edit" "$file")
    printf '%s\n' "$edited" >"$file"
  done
done
title="Perigee $version"
if [ "${modules[0]}" = storelib ]; then title="storelib $version"; fi
git diff --quiet || git commit -q -a -m "Release $title"
for module in "${modules[@]}"; do
  git tag -a -m "$title" "$module/$version"
  echo "tagged $module/$version"
done
