"""Time the artifact and the JIT from `import nojit` to the first result, with torch and CUDA already up.

python benchmarks/startup.py BUNDLE
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OP = "llama3-8b/attention"


def make_batch(device: str) -> dict:
    import torch

    shapes = {"queries": (8, 32, 128), "keys": (8, 8, 128), "values": (8, 8, 128), "kv_cache": (512, 16, 8, 2, 128)}
    batch = {name: torch.randn(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}
    indices = {"kv_lens": [1024] * 8, "block_tables": range(512), "query_start_loc": range(9), "distribution": [8] * 3}
    return batch | {name: torch.tensor(entries, dtype=torch.int32, device=device) for name, entries in indices.items()}


def first_result_seconds(way: str, bundle: Path) -> float:
    """Time `way` in this fresh process. For the artifact, `import triton` is made to fail."""
    import torch

    if way == "artifact":
        sys.modules["triton"] = None  # type: ignore[assignment]
    batch = make_batch("cuda")
    torch.cuda.synchronize()

    began = time.perf_counter()
    import nojit

    if way == "artifact":
        nojit.load(bundle)[OP](**batch)
    else:
        from nojit.format.index import Index
        from nojit_aot.backends.cuda.jit import bind_jit, current_gpu
        from nojit_aot.spec import OpSpec

        target = "cuda:sm{}{}".format(*torch.cuda.get_device_capability())
        spec = OpSpec.from_entry(OP, target, Index(bundle)[target].ops[OP])
        bind_jit(spec, current_gpu(spec, next(spec.variants()).bucket), batch)()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--way", choices=["artifact", "jit"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        print(first_result_seconds(options.way, options.bundle))
        return
    # As an install does, so that neither side is timed compiling Python.
    packages = subprocess.check_output([sys.executable, "-c", _PACKAGE_FOLDERS], text=True).splitlines()
    subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
    with tempfile.TemporaryDirectory() as cache:

        def seconds(way: str) -> float:
            command = [sys.executable, __file__, str(options.bundle), "--way", way]
            return float(subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}))

        cold = seconds("jit")
        pairs = [(seconds("artifact"), seconds("jit")) for _ in range(options.repeats)]
    artifact, warm = map(statistics.median, zip(*pairs, strict=True))
    print(f"artifact           {artifact * 1e3:8.1f} ms")
    print(f"JIT, warm cache    {warm * 1e3:8.1f} ms, {warm / artifact:.0f}x")
    print(f"JIT, empty cache   {cold * 1e3:8.1f} ms, {cold / artifact:.0f}x")


_PACKAGE_FOLDERS = "for name in 'nojit', 'nojit_aot', 'nojit_kernels': print(*__import__(name).__path__)"

if __name__ == "__main__":
    main()
