#!/usr/bin/env bash
# `make dist`: writes an archive for each OS/ARCH given, and SHA256SUMS, in place of what dist/ holds.
set -euo pipefail
umask 022
cd "$(dirname "$0")/.."
: "${VERSION:?run this as make dist}" "${STAMP:?}" "${COMMANDS:?}" "${1:?PLATFORMS is empty}"
for platform in "$@"; do
  if ! [[ $platform =~ ^(linux|darwin)/(amd64|arm64)$ ]]; then
    echo "PLATFORMS has '$platform'; use linux/amd64, linux/arm64, darwin/amd64 or darwin/arm64" >&2
    exit 2
  fi
done
read -ra commands <<<"$COMMANDS"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# build OS/ARCH DIR PACKAGE...
build() { GOOS=${1%/*} GOARCH=${1#*/} go build -ldflags "-s -w $STAMP" -o "$2/" "${@:3}"; }

build "$(go env GOHOSTOS)/$(go env GOHOSTARCH)" "$work" ./tools/cmd/perigee
scripts/completions.sh "$work/perigee" "$work"
mkdir -p "$work/share/doc/perigee/tools"
cp -R README.md docs "$work/share/doc/perigee"
# An operator's keys may lie beside the deploy files, where the Compose file expects them.
tar -cf - --exclude secrets tools/deploy | tar -xf - -C "$work/share/doc/perigee"

owner=(--uid 0 --gid 0)
if [[ $(tar --version) == *GNU* ]]; then owner=(--owner 0 --group 0); fi
mkdir "$work/dist"
for platform in "$@"; do
  name=perigee-$VERSION-${platform/\//-}
  build "$platform" "$work/$name/bin" "${commands[@]}"
  cp -R "$work/share" "$work/$name"
  COPYFILE_DISABLE=1 tar -czf "$work/dist/$name.tar.gz" --numeric-owner "${owner[@]}" -C "$work" "$name"
done

sum=(shasum -a 256)
if command -v sha256sum >/dev/null; then sum=(sha256sum); fi
(cd "$work/dist" && "${sum[@]}" -- *.tar.gz | tee SHA256SUMS)
rm -rf dist
mv "$work/dist" dist
