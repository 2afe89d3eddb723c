#!/usr/bin/env bash
# Start the server command that is given, on loopback. Send it traffic of every size, and stop it.
set -euo pipefail
. "$(dirname "$0")/settings.sh"

"$@" --host 127.0.0.1 &
server=$!
nojit sweep "http://127.0.0.1:$PORT" --max-num-seqs "$MAX_NUM_SEQS" &
sweep=$!
trap 'kill "$server" "$sweep" 2>/dev/null || true; wait' EXIT

# Do not wait for a server that has died.
while kill -0 "$sweep" 2>/dev/null; do
  if ! kill -0 "$server" 2>/dev/null; then
    echo "The server stopped before the sweep had ended." >&2
    exit 1
  fi
  sleep 0.2
done
wait "$sweep"

kill "$server"
# 143 is the status of a process that SIGTERM ended.
wait "$server" || [ $? = 143 ]
