"""Record a real vLLM server, and serve it with no compiler. The models are small, with random weights.

python benchmarks/recorded_vllm.py FOLDER record   # with `nojit sweep`; this also warms Triton's cache
nojit build FOLDER/MODEL/MODEL.toml --out FOLDER/MODEL/bundle
python benchmarks/recorded_vllm.py FOLDER serve    # beside a start from that warm cache
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nojit import Error
from nojit_aot.recording.vllm_sweep import Completion, Server
from recorded import NOJIT, without_compilers
from vllm_engine import PRIVATE

_LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
_EXPERTS = _LLAMA | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
MODELS = {
    "llama": _LLAMA | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "moe": _EXPERTS | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]},
    "hybrid": _EXPERTS | {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]},
}
MAX_SEQS = 256
OPTIONS = f"""--host 127.0.0.1 --load-format dummy --attention-backend FLASH_ATTN --gdn-prefill-backend triton
--max-model-len 8192 --max-num-seqs {MAX_SEQS} --max-num-batched-tokens 2048 --kv-cache-memory-bytes 2147483648
--gpu-memory-utilization 0.05 --compilation-config {{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY"}}""".split()


def write_model(folder: Path, name: str) -> None:
    """Write a configuration, and a tokenizer whose words are made of letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    words = ["<unk>", "<s>", "</s>", *("".join(chr(97 + int(digit)) for digit in str(at)) for at in range(31997))]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


@contextlib.contextmanager
def serving(folder: Path, log: str, wrapper: list, *options: str, **variables: str):
    """Start `vllm serve` under `wrapper`. Give its URL, a client, and the seconds until it answered."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder / "model", "--port", port]
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    command, began = list(map(str, [*wrapper, *vllm, *OPTIONS, *options])), time.perf_counter()
    with (folder / log).open("w") as output:
        process = subprocess.Popen(command, env=os.environ | PRIVATE | caches | variables, stdout=output, stderr=output)
    try:
        server = Server(url := f"http://127.0.0.1:{port}")
        while not server.model:
            if process.poll() is not None:
                raise Error(f"the server ended; see {folder / log}")
            with contextlib.suppress(Error):
                server.wait(1)
        yield url, server, time.perf_counter() - began
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


def random_requests(count: int) -> list[Completion]:
    """Of other lengths and combinations than the sweep's."""
    chance, requests = random.Random(1), []
    for _ in range(count):
        options = {"logprobs": chance.randint(0, 20), "max_tokens": chance.randint(1, 40)}
        options["temperature"] = chance.choice([0, 0.6, 1, 1.3])
        more = {"top_k": 40, "top_p": 0.8, "min_p": 0.05, "seed": 7, "repetition_penalty": 1.2, "presence_penalty": 0.3}
        options |= {name: value for name, value in more.items() if chance.random() < 0.3}
        requests.append(Completion([round(2 ** chance.uniform(0, 12.9))], options))
    return requests


def record(folder: Path, name: str) -> dict:
    write_model(folder / "model", name)
    with serving(folder, "record.log", [*NOJIT, "record", "--out", folder / f"{name}.toml", "--"]) as (url, _, seconds):
        print(name, f"started in {seconds:.1f} s", flush=True)
        began = time.perf_counter()
        subprocess.run([*NOJIT, "sweep", url, "--max-num-seqs", str(MAX_SEQS)], check=True)
        return {"start with an empty cache, s": seconds, "sweep, s": time.perf_counter() - began}


def serve(folder: Path, name: str) -> dict:
    def warm_start() -> float:
        with serving(folder, "warm.log", []) as (_, _, seconds):
            return seconds

    (misses := folder / "misses.jsonl").unlink(missing_ok=True)
    wrapper = [*NOJIT, "run", "--strict", "--save-misses", misses, folder / "bundle", "--"]
    options, requests = ("--jit-monitor-mode", "error"), random_requests(500)
    with ThreadPoolExecutor() as beside:
        warm = beside.submit(warm_start)
        with serving(folder, "serve.log", wrapper, *options, **without_compilers(folder)) as (_, server, seconds):
            print(name, f"started in {seconds:.1f} s", flush=True)
            refusals = []
            for at, clients in enumerate((1, 4, 16, 64, 100)):
                with ThreadPoolExecutor(clients) as threads:
                    refusals += threads.map(server.complete, requests[100 * at : 100 * at + 100])
    return {
        "start with a warm cache, s": warm.result(),
        "start from the bundle, s": seconds,
        "answered": refusals.count(None),
        "kinds of launch on a slow variant": len([line for line in misses.read_text().splitlines() if line]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", choices=["record", "serve"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    options = parser.parse_args()
    step = {"record": record, "serve": serve}[options.step]
    with ThreadPoolExecutor(len(options.models)) as threads:
        futures = {name: threads.submit(step, options.folder.absolute() / name, name) for name in options.models}
        for name, future in futures.items():
            print(name, future.exception() or json.dumps(future.result(), indent=1), flush=True)
    sys.exit(any(future.exception() for future in futures.values()))


if __name__ == "__main__":
    main()
