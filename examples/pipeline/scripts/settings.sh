# The server's settings, which recording, checking and serving share. Record again after you change them.
# shellcheck shell=bash disable=SC2034

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
PORT=${PORT:-8000}
MAX_NUM_SEQS=${MAX_NUM_SEQS:-256}
# Mode 0 leaves out torch.compile, whose kernels are not recorded.
SERVER=(vllm serve "$MODEL" --port "$PORT" --max-num-seqs "$MAX_NUM_SEQS"
  --compilation-config '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}')

RECORDING=shapes/server.toml
# What pip and nojit call the packed bundle.
BUNDLE=server-kernels
