"""An op for each thing that a host function may do besides a plain launch. All results are exact."""

import dataclasses

import numpy as np
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from nojit_aot import Array, Op, Scalar, Signature, cdiv

VOCABULARY = 151936


@dataclasses.dataclass(frozen=True)
class Params:
    way: str = ""


def _op(host, reference, arrays, results, example=None, **more):
    return Op(
        params=Params,
        axes=("rows",),
        signature=lambda params: Signature(arrays, results, **more),
        cuda=host,
        reference=reference,
        compare=lambda params, name, found, expected: None if np.array_equal(found, expected, True) else "differs",
        **({"example": example} if example else {}),
    )


def _vector(name, dtype="float32"):
    return (Array(name, dtype, ("rows",)),)


@triton.jit
def multiply(x, out, count, factor, block: tl.constexpr, even: tl.constexpr):
    tl.static_assert(block <= 1024)
    at = tl.program_id(0) * block + tl.arange(0, block)
    inside = None if even else at < count
    tl.store(out + at, tl.load(x + at, inside) * factor, inside)


def _blocks(*blocks):
    return [triton.Config({"block": block}) for block in blocks]


_even = triton.heuristics({"even": lambda named: named["count"] % named["block"] == 0})
_without_64 = {"early_config_prune": lambda configs, named, **_: [it for it in configs if it.kwargs["block"] != 64]}
TUNED_KERNELS = {
    "": triton.autotune(_blocks(16, 32, 64, 8), ["count"], _without_64)(_even(multiply)),
    # The first fails its `static_assert`, and the second is no power of two.
    "failing first": triton.autotune(_blocks(2048, 24, 16, 32), ["count"])(_even(multiply)),
    "failing": triton.autotune(_blocks(2048, 4096), ["count"])(_even(multiply)),
}


def tuned(gpu, params, *, x, scale, out):
    rows = x.shape[0]
    TUNED_KERNELS[params.way][lambda meta: (triton.cdiv(rows, meta["block"]),)](
        x, out, rows, 1 / scale * (rows + 1) ** -0.5
    )


TUNED = _op(
    tuned,
    lambda params, x, scale: x * np.float32(1 / scale * (len(x) + 1) ** -0.5),
    _vector("x"),
    _vector("out"),
    scalars=(Scalar("scale", "float32"),),
)


def clustered(gpu, params, *, x, out):
    options = {"launch_cooperative_grid": True} if params.way == "cooperative" else {"num_ctas": 2}
    multiply[(cdiv(x.shape[0], 512),)](x, out, x.shape[0], 2.0, 512, False, **options)


def _doubled(xla, params, *, x):
    return (2 * x,)


CLUSTERED = _op(clustered, lambda params, x: 2 * x, _vector("x"), _vector("out"))
IN_EIGHTS = dataclasses.replace(
    _op(clustered, lambda params, x: 2 * x, _vector("x"), _vector("out"), multiples={"rows": 8}), xla=_doubled
)


@triton.jit
def add_strided(x, out, width, x_strides, out_strides):
    row, column = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64)
    target, inside = out + row * out_strides[0] + column * out_strides[1], column < width
    tl.store(target, tl.load(target, inside) + tl.load(x + row * x_strides[0] + column * x_strides[1], inside), inside)


def _add(x, out):
    add_strided[(x.shape[0], cdiv(x.shape[1], 64))](x, out, x.shape[1], x.stride(), out.stride())


def viewed(gpu, params, *, x, out):
    left, right = x.chunk(2, dim=-1)
    total = gpu.zeros(left.T.shape, "float32").T
    _add(left, total)
    _add(right[1:], total[:-1])
    _add(x[-1:, ::2].expand(total.shape), total)
    _add(total, out.zero_())


def _viewed_reference(params, x):
    left, right = np.split(x, 2, axis=1)
    return left + np.concatenate([right[1:], np.zeros_like(right[:1])]) + x[-1:, ::2]


VIEWED = _op(
    viewed,
    _viewed_reference,
    (Array("x", "float32", ("rows", "width"), strided=(0,)),),
    (Array("out", "float32", ("rows", ("//", "width", 2)), strided=(0,)),),
    multiples={"width": 32},
)


@triton.jit
def count_values(x, counts, rows):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.atomic_add(counts + tl.load(x + at, at < rows, 0), 1, at < rows)


def _clear_counts(named):
    named["counts"].zero_()


_COUNT = triton.autotune([triton.Config({}, num_warps=warps, pre_hook=_clear_counts) for warps in (2, 4)], [])(
    count_values
)


def counted(gpu, params, *, x, counts):
    _COUNT[(cdiv(x.shape[0], 128),)](x, counts, x.shape[0])


COUNTED = _op(
    counted,
    lambda params, x: np.bincount(x, minlength=5001),
    _vector("x", "int32"),
    (Array("counts", "int32", (5001,)),),
    lambda params, sizes, rng: {"x": rng.integers(5001, size=sizes["rows"], dtype=np.int32)},
)


@triton.jit
def shift_tiles(step, source, sink):
    row = 16 * tl.program_id(0)
    sink.store([row, 0], source.load([row, 0]) + step)


def tiled(gpu, params, *, x, out):
    source = TensorDescriptor.from_tensor(x[:, 8:68], [16, 64], padding="nan")
    shift_tiles[(cdiv(x.shape[0], 16),)](3, source, TensorDescriptor.from_tensor(out, [16, 64]))


TILED = _op(
    tiled,
    lambda params, x: np.pad(x[:, 8:68] + 3, [(0, 0), (0, 4)], constant_values=np.nan),
    (Array("x", "float32", ("rows", 80), strided=(0,)),),
    (Array("out", "float32", ("rows", 64)),),
)


@triton.jit
def store_numbers(out, rows, logits, is_large):
    tl.store(out, rows)
    tl.store(out + 1, logits)
    tl.store(out + 2, (~is_large).to(tl.int64))


def wide(gpu, params, *, x, out):
    rows = x.shape[0]
    if params.way == "sized by the bound":
        gpu.empty((gpu.bucket["rows"],), "float32")
    store_numbers[(1,)](out, rows, rows * VOCABULARY, rows > 100, num_warps=1 if gpu.bucket["rows"] <= 64 else 2)


WIDE = _op(
    wide,
    lambda params, x: np.array([len(x), len(x) * VOCABULARY, len(x) <= 100]),
    _vector("x"),
    (Array("out", "int64", (3,)),),
)


def chained(gpu, params, *, x, out):
    rows = x.shape[0]
    for target in [*(gpu.empty((rows,), "float32") for _ in range(100)), out]:
        multiply[(cdiv(rows, 512),)](x, target, rows, -1.0, 512, False)
        x = target


CHAINED = _op(chained, lambda params, x: -x, _vector("x"), _vector("out"))

# The manifest's table for each op.
TABLES = {
    "tuned": 'kernel = "support.host_ops:TUNED"\nbuckets.rows = 256\nway = "failing first"',
    "clustered": 'kernel = "support.host_ops:CLUSTERED"\nbuckets.rows = 4096',
    "cooperative": 'kernel = "support.host_ops:CLUSTERED"\nbuckets.rows = 4096\nway = "cooperative"',
    "viewed": 'kernel = "support.host_ops:VIEWED"\nbuckets.rows = 64',
    "counted": 'kernel = "support.host_ops:COUNTED"\nbuckets.rows = 4096',
    "tiled": 'kernel = "support.host_ops:TILED"\nbuckets.rows = 1024',
    "wide": 'kernel = "support.host_ops:WIDE"\nbuckets.rows = [64, 8192, 16384]\nopen_ended = ["rows"]',
    "chained": 'kernel = "support.host_ops:CHAINED"\nbuckets.rows = 1024',
}


def write_manifest(folder, target, names=TABLES):
    tables = "".join(f"[ops.{name}]\n{TABLES[name]}\n" for name in names)
    (folder / "m.toml").write_text(f'targets = ["{target}"]\n{tables}')
    return folder / "m.toml"


def interpret(spec, bucket, arguments):
    """Only within `interpreter.call`. The interpreter cannot benchmark, so each kernel keeps one config."""
    from support import interpreter

    for tuner in (*TUNED_KERNELS.values(), _COUNT):
        tuner.configs = tuner.configs[:1]
    return interpreter._run(spec, bucket, arguments)


def interpret_clearing(shape, index):
    """Only within `interpreter.call`. Returns ones of this shape, after nojit's kernel has cleared `index`."""
    import torch

    from nojit_aot.backends.cuda import views, zeros

    ones = torch.ones(shape, dtype=torch.int32)
    part = ones[index]
    zeros.launch_zero(part, views.View("x", 4, 0, "int32", tuple(part.shape), part.stride(), None))
    return ones.numpy()
