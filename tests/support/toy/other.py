import triton
import triton.language as tl


@triton.jit
def _negate(x, out, rows, block: tl.constexpr, broken: tl.constexpr):
    at = tl.arange(0, block)
    if broken:
        tl.inline_asm_elementwise("no_such_instruction $0;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.store(out + at, -tl.load(x + at, at < rows), at < rows)


def negate(gpu, params, *, x, out):
    _negate[(1,)](x, out, x.shape[0], gpu.bucket["rows"], params.fault == "ptxas" and gpu.bucket["rows"] == 64)
