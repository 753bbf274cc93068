#!/usr/bin/env bash
# Lists the workspace's modules, as directories relative to the root.
set -euo pipefail
awk '/^use \(/ { on = 1; next } /^\)/ { on = 0 } on { sub(/^\.\//, "", $1); print $1 }' "$(dirname "$0")/../go.work"
