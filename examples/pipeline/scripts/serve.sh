#!/usr/bin/env bash
# Serve from the installed wheel. Arguments go to the server.
# STRICT=1 makes a kernel that was not built an error. Otherwise Triton compiles it, and MISSES names a file to note it in.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

options=(--digest "${BUNDLE_DIGEST:?expected the digest from dist/digest}")
if [ "${STRICT:-0}" = 1 ]; then options+=(--strict); fi
if [ -n "${MISSES:-}" ]; then options+=(--save-misses "$MISSES"); fi
exec nojit run "${options[@]}" "$BUNDLE" -- "${SERVER[@]}" "$@"
