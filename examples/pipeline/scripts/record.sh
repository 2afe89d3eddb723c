#!/usr/bin/env bash
# On the kind of GPU that will serve: add the server's Triton kernels to the recording.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

"$(dirname "$0")/sweep.sh" nojit record --out "$RECORDING" -- "${SERVER[@]}"
