#!/usr/bin/env bash
# On a GPU, in the serving image: fail if the sweep needs any Triton kernel that was not built.
set -euo pipefail

STRICT=1 "$(dirname "$0")/sweep.sh" "$(dirname "$0")/serve.sh"
