"""Record a real vLLM server, and serve it with no compiler. The models are small, with random weights.

python benchmarks/recorded_vllm.py FOLDER record   # with `nojit sweep`; this also warms Triton's cache
nojit build FOLDER/MODEL/MODEL.toml --out FOLDER/MODEL/bundle
python benchmarks/recorded_vllm.py FOLDER serve    # beside a start from that warm cache

`--models custom custom-compiled` adds our attention back end, in compilation mode 0 and in vLLM's default mode. Record
those with NOJIT_BUNDLE naming a bundle of shapes/llama3-8b-vllm.toml, and build that manifest beside their recordings.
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
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from nojit import Error
from nojit_aot.recording.vllm_sweep import Completion, Server
from recorded import NOJIT, without_compilers
from vllm_engine import LLAMA, PRIVATE, family, write_config

_EXPERTS = LLAMA | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}


class Setup(NamedTuple):
    model: dict
    backend: str = "FLASH_ATTN"
    # vLLM's default mode, with torch.compile, in place of its mode 0.
    compiled: bool = False


SETUPS = {
    "llama": Setup(LLAMA),
    "moe": Setup(_EXPERTS | family("qwen3_moe", "Qwen3Moe")),
    "hybrid": Setup(_EXPERTS | family("qwen3_next", "Qwen3Next")),
    "custom": Setup(LLAMA, "CUSTOM"),
    "custom-compiled": Setup(LLAMA, "CUSTOM", compiled=True),
}
MAX_SEQS, REQUESTS, WHEEL = 256, 500, "server-kernels"
OPTIONS = f"""--host 127.0.0.1 --load-format dummy --gdn-prefill-backend triton --max-model-len 8192
--max-num-seqs {MAX_SEQS} --max-num-batched-tokens 2048 --kv-cache-memory-bytes 2147483648
--gpu-memory-utilization 0.05""".split()
MODE_0 = "--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}'


def write_model(folder: Path, name: str) -> None:
    """Write a configuration, and a tokenizer whose words are made of letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    write_config(folder, SETUPS[name].model)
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
    setup = SETUPS[folder.name]
    vllm += ["--attention-backend", setup.backend, *(() if setup.compiled else MODE_0)]
    # Unless it is given a folder, Triton puts Inductor's cubins in torch's cache, which is what gets shipped.
    folders = {"TRITON_HOME": "triton", "VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "vllm/inductor"}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_DIR"} | PRIVATE
    environment |= {name: str(folder / each) for name, each in folders.items()}
    command, began = list(map(str, [*wrapper, *vllm, *OPTIONS, *options])), time.perf_counter()
    with (folder / log).open("w") as output:
        process = subprocess.Popen(command, env=environment | variables, stdout=output, stderr=output)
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


def install_wheel(folder: Path) -> Path:
    """Pack the bundle, install its wheel in a folder of its own, and return that."""
    subprocess.run([*NOJIT, "pack", folder / "bundle", "--name", WHEEL, "--out", folder / "dist"], check=True)
    wheel = max(folder.glob("dist/*.whl"), key=os.path.getmtime)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--upgrade"]
    subprocess.run([*pip, "--target", folder / "site", wheel], check=True)
    return folder / "site"


def needs(folder: Path) -> dict:
    """Return what the server ran, wrote and compiled, from its logs. Only what Python itself does is seen."""
    events = [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]
    commands = (" ".join([Path(words[0]).name, *words[1:3]]) for kind, words in events if kind == "runs")
    paths = (Path(path) for kind, path in events if kind == "writes")
    places = (
        Path(*path.relative_to(folder).parts[:2]) if path.is_relative_to(folder) else path.parent for path in paths
    )
    log = (folder / "serve.log").read_text()
    return {
        "programs run": Counter(commands),
        "places written": Counter(map(str, places)),
        "graphs from Inductor's cache": log.count("fx graph cache hit"),
        "graphs that Inductor compiled": log.count("fx graph cache miss") + log.count("Bypassing FX Graph Cache"),
    }


def serve(folder: Path, name: str) -> dict:
    def warm_start() -> float:
        with serving(folder, "warm.log", []) as (_, _, seconds):
            return seconds

    misses, audit, setup = folder / "misses.jsonl", folder / "audit.jsonl", SETUPS[name]
    for path in misses, audit:
        path.unlink(missing_ok=True)
    search = [install_wheel(folder), Path(__file__).with_name("audit"), *os.environ.get("PYTHONPATH", "").split(":")]
    variables = {"PYTHONPATH": ":".join(map(str, filter(None, search))), "NOJIT_BUNDLE": WHEEL}
    variables |= {"AUDIT_LOG": str(audit), "PYTHONDONTWRITEBYTECODE": "1", "TORCH_LOGS": "torch._inductor.codecache"}
    # torch's cache is keyed by the real ptxas's version, so there the tools are only watched.
    variables |= {"TRITON_HOME": "/proc/no-cache"} if setup.compiled else without_compilers(folder)
    wrapper = [*NOJIT, "run", "--strict", "--save-misses", misses, WHEEL, "--"]
    requests, refusals = random_requests(REQUESTS), []
    with ThreadPoolExecutor() as beside:
        warm = None if setup.backend == "CUSTOM" else beside.submit(warm_start)
        with serving(folder, "serve.log", wrapper, "--jit-monitor-mode", "error", **variables) as (_, server, seconds):
            print(name, f"started in {seconds:.1f} s", flush=True)
            for at, clients in enumerate((1, 4, 16, 64, 100)):
                with ThreadPoolExecutor(clients) as threads:
                    refusals += threads.map(server.complete, requests[at::5])
    return {
        "start with a warm cache, s": warm and warm.result(),
        "start from the bundle, s": seconds,
        "answered": refusals.count(None),
        "kinds of launch on a slow variant": len([line for line in misses.read_text().splitlines() if line]),
    } | needs(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", choices=["record", "serve"])
    parser.add_argument("--models", nargs="+", default=list(SETUPS)[:3], choices=list(SETUPS))
    options = parser.parse_args()
    step = {"record": record, "serve": serve}[options.step]
    with ThreadPoolExecutor(len(options.models)) as threads:
        futures = {name: threads.submit(step, options.folder.absolute() / name, name) for name in options.models}
        for name, future in futures.items():
            print(name, future.exception() or json.dumps(future.result(), indent=1), flush=True)
    sys.exit(any(future.exception() for future in futures.values()))


if __name__ == "__main__":
    main()
