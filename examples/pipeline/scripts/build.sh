#!/usr/bin/env bash
# With no GPU: compile and verify shapes/, and leave a wheel and its digest in dist/.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

nojit build shapes --out artifacts
nojit verify artifacts
rm -rf dist
nojit pack artifacts --name "$BUNDLE" --out dist
nojit inspect artifacts --json | python3 -c 'import json, sys; print(json.load(sys.stdin)["digest"])' >dist/digest
