"""An ordinary Triton program that knows nothing of nojit. It needs torch and an NVIDIA GPU.

nojit record --out shapes/program.toml -- python examples/triton_program.py 1 100 4096
nojit build shapes/program.toml
nojit run --strict artifacts -- python examples/triton_program.py 7 640 20000
"""

import sys

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"ROWS": rows}) for rows in (1, 4)], key=["tokens"])
@triton.jit
def rms_norm_kernel(x, out, tokens, epsilon, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + at, row < tokens, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(out + at, values * scale, row < tokens)


def rms_norm(x):
    out, (tokens, width) = torch.empty_like(x), x.shape
    rms_norm_kernel[lambda config: (triton.cdiv(tokens, config["ROWS"]),)](x, out, tokens, 1e-6, width)
    return out


if __name__ == "__main__":
    for tokens in map(int, sys.argv[1:]):
        x = torch.randn(tokens, 512).cuda()
        error = (rms_norm(x) - torch.nn.functional.rms_norm(x, [512], eps=1e-6)).abs().max()
        print(f"{tokens} tokens: the largest error is {error:.1e}")
