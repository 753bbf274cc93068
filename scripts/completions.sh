#!/usr/bin/env bash
# `completions.sh PERIGEE PREFIX` writes the command's completions where each shell looks under a prefix.
set -euo pipefail
umask 022
perigee=$1 share=$2/share
write() {
  mkdir -p "$(dirname "$2")"
  "$perigee" completion "$1" >"$2"
}
write bash "$share/bash-completion/completions/perigee"
write zsh "$share/zsh/site-functions/_perigee"
write fish "$share/fish/vendor_completions.d/perigee.fish"
