#!/usr/bin/env bash
# Runs golangci-lint, gofmt's check included: on every module, or `lint.sh MODULE [PACKAGES]`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
lint=$("$root/scripts/tool.sh" golangci-lint)
modules=${1:-$("$root/scripts/modules.sh")}
shift || true
status=0
for module in $modules; do
  (cd "$root/$module" && "$lint" run --allow-serial-runners --config "$root/.golangci.yml" "${@:-./...}") || status=1
done
exit $status
