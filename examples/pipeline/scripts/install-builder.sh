#!/usr/bin/env bash
# Install nojit's builder, with the Triton that the recording was made with.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

triton=$(python3 -c 'import sys, tomllib; print(tomllib.load(sys.stdin.buffer)["recording"]["triton"])' <"$RECORDING")
wheels=(vendor/nojit-*.whl)
python3 -m pip install "${wheels[0]}[build]" "triton==$triton"
