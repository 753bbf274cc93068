#!/usr/bin/env bash
# `make check-install`: releases a copy of this tree under made-up versions, installs it as users do, and
# uses what was installed. A workspace hides a missing `require`; this does not.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
prefix=github.com/perigeemq/perigee
version=v1.999.0 store_version=v1.998.0
programs=(tools/cmd/perigee nameserver/cmd/perigee-nameserver broker/cmd/perigee-broker admin-console/cmd/perigee-console)

work=$(mktemp -d)
servers=()
stop_servers() {
  for pid in ${servers[@]+"${servers[@]}"}; do
    if kill "$pid" 2>/dev/null; then wait "$pid" || true; fi
  done
  servers=()
}
trap 'stop_servers; chmod -R u+w "$work"; rm -rf "$work"' EXIT
step() { echo "-- $1 (${SECONDS}s)"; }
fail() {
  echo "check-install.sh: $*" >&2
  exit 1
}
expect() { [ "$2" = "$3" ] || fail "$1: got '$2', want '$3'"; }
refused() { ! "$@" >/dev/null 2>&1 || fail "'$*' should have been refused"; }

# git_config KEY VALUE holds for this script alone.
git_config() {
  local n=${GIT_CONFIG_COUNT:-0}
  export "GIT_CONFIG_KEY_$n=$1" "GIT_CONFIG_VALUE_$n=$2" GIT_CONFIG_COUNT=$((n + 1))
}

# serve PROGRAM FLAG... starts a server on a free port, and sets $address.
serve() {
  local log
  log=$(mktemp "$work/log.XXXXXX")
  "$@" --listen 127.0.0.1:0 --log-format json 2>"$log" &
  servers+=($!)
  for _ in $(seq 600); do
    address=$(sed -n '/"msg":"started"/s/.*"listen":"\([^"]*\)".*/\1/p' "$log")
    if [ -n "$address" ]; then return; fi
    kill -0 $! 2>/dev/null || break
    sleep 0.1
  done
  fail "$1 did not start: $(cat "$log")"
}

# use DIR checks the programs in a directory, and leaves their cluster running at $nameserver.
use() {
  local program said
  for program in "${programs[@]##*/}"; do
    said=$("$1/$program" --version)
    expect "$program --version" "${said##* }" $version
  done
  stop_servers
  serve "$1/perigee-nameserver"
  nameserver=$address
  serve "$1/perigee-broker" --dir "$(mktemp -d "$work/data.XXXXXX")" --peer-listen 127.0.0.1:0 --nameserver "$nameserver" --segment-size 1MiB
  serve "$1/perigee-console" --nameserver "$nameserver"
  local perigee=("$1/perigee" --nameserver "$nameserver" --timeout 60s)
  "${perigee[@]}" topic create orders >/dev/null
  "${perigee[@]}" send orders "through $1" >/dev/null
  said=$("${perigee[@]}" consume orders --group billing --max 1)
  [[ $said == *"through $1"* ]] || fail "consumed '$said'"
}

# outside NAME MODULE@VERSION builds scripts/testdata/NAME as a module of its own, in which it leaves us.
outside() {
  cp -R "$root/scripts/testdata/$1" "$work/$1"
  cd "$work/$1"
  go mod init "example.com/$1" 2>/dev/null
  go mod edit -require "$prefix/$2"
  go mod tidy 2>"$work/log" || fail "$(cat "$work/log")"
  go build -ldflags '-s -w' -o program
}

step "release a copy"
git_config user.name check-install
git_config user.email check-install@example.com
git_config commit.gpgSign false
git_config tag.gpgSign false
mkdir "$work/clone"
cd "$root"
git ls-files --cached --others --exclude-standard | while read -r file; do
  if [ -e "$file" ]; then echo "$file"; fi
done | tar -cf - -T - | tar -xf - -C "$work/clone"
cd "$work/clone"
git init -q
git add -A
git commit -q -m "Copy the tree"
refused scripts/release.sh $version # storelib has no tag yet
scripts/release.sh storelib $store_version >/dev/null
expect "the tags of storelib's release" "$(git tag)" storelib/$store_version
scripts/release.sh $version >/dev/null
refused scripts/release.sh $version

step "make dist"
make -s dist PLATFORMS="$(go env GOHOSTOS)/$(go env GOHOSTARCH)"
cd dist
if command -v sha256sum >/dev/null; then sha256sum -c SHA256SUMS; else shasum -a 256 -c SHA256SUMS; fi
mkdir "$work/archive"
tar -xzf perigee-$version-*.tar.gz -C "$work/archive" --strip-components 1
cd "$work"
[[ $(go version -m archive/bin/perigee-broker) == *CGO_ENABLED=0* ]] || fail "the archive's programs are not static"
for file in bash-completion/completions/perigee zsh/site-functions/_perigee fish/vendor_completions.d/perigee.fish; do
  grep -q __complete "archive/share/$file" || fail "the archive lacks share/$file"
done
expect "completing 'perigee topic cr'" "$(archive/bin/perigee __completeNoDesc topic cr 2>/dev/null | sed -n 1p)" create
use "$work/archive/bin"

step "the first guide's program, in a module of its own"
# sample PAGE LANGUAGE START prints the page's block of code that starts so.
sample() {
  sed -n "/^\`\`\`$2\$/,/^\`\`\`\$/p" "$root/docs/$1" | sed -n "/^$3/,/^\`\`\`\$/p" | sed '$d'
}
mkdir "$work/hello"
cd "$work/hello"
sample start.md go 'package main' >main.go
sample install.md sh 'go mod init' | sed "s|[$]HOME/perigee|$work/clone|" | bash -e 2>"$work/log" || fail "$(cat "$work/log")"
expect "its output" "$(PERIGEE_NAMESERVER=$nameserver go run main.go)" "order-18 was placed"
cd "$work"

step "go install"
# The made-up versions go to a module cache that ends with this script. The usual one feeds it, so nothing
# is downloaded twice, and with -trimpath nothing is compiled again for having moved.
GOPROXY=file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)
export GOPROXY GOMODCACHE=$work/modules GOBIN=$work/gobin GOWORK=off GOPRIVATE=${prefix%/*}
git_config "url.file://$work/clone.insteadOf" https://$prefix
for program in "${programs[@]}"; do
  go install -ldflags '-s -w' "$prefix/$program@$version" 2>"$work/log" || fail "$(cat "$work/log")"
done
expect "the broker's storelib" "$(go version -m "$GOBIN/perigee-broker" | awk -v m=$prefix/storelib '$2 == m { print $3 }')" $store_version
use "$GOBIN"

step "a program on sdk-go alone"
outside sdk sdk-go@$version
expect "its output" "$(./program "$nameserver")" "order-17 paid"
graph=$(go mod graph)
expect "its modules of Perigee" "$(grep -o "$prefix/[a-z-]*" <<<"$graph" | sort -u | xargs)" "$prefix/proto $prefix/sdk-go"
expect "its modules of Raft" "$(grep -i raft <<<"$graph" || true)" ""

step "a program on storelib alone"
outside storelib storelib@$store_version
expect "its output" "$(./program "$work/store")" "order-17 paid"
graph=$(go mod graph)
expect "its modules of Perigee" "$(grep -o "$prefix/[a-z-]*" <<<"$graph" | sort -u | xargs)" "$prefix/storelib"
expect "its modules of Raft and RPC" "$(grep -iE 'raft|kitex' <<<"$graph" || true)" ""

step "all ways work"
