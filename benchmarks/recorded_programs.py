"""The programs of recorded.py. Each takes a length, makes its inputs, and returns a call that gives its results."""

import torch
import triton
import triton.language as tl

DEVICE = "cuda"


def _normal(*shape, dtype=torch.bfloat16, grad=True):
    return torch.randn(shape, dtype=dtype, device=DEVICE).requires_grad_(grad)


def _with_gradients(outputs, inputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    kept = [out.detach().clone() for out in outputs]  # a backward pass may work in place
    return [*kept, *torch.autograd.grad(outputs, inputs, [out.clone() for out in kept])]


def fla():
    """fla-core's gated delta rule, forward and backward, with 16 heads of 128."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def program(length):
        q, k, v = (_normal(1, length, 16, 128) for _ in range(3))
        decay = torch.nn.functional.logsigmoid(_normal(1, length, 16, dtype=torch.float32, grad=False))
        inputs = q, k, v, decay.requires_grad_(), _normal(1, length, 16, grad=False).sigmoid().requires_grad_()
        return lambda: _with_gradients(chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0], inputs)

    return program


def liger():
    """liger-kernel's RMS norm, SwiGLU, RoPE and cross-entropy, forward and backward, at Llama 3 8B's widths."""
    from liger_kernel.ops import cross_entropy, rms_norm, rope, swiglu

    def program(length):
        def differentiate(function, tensors, *others):
            copies = [tensor.clone().requires_grad_() for tensor in tensors]
            return _with_gradients(function.apply(*(copy * 1 for copy in copies), *others), copies)

        shapes = (length, 4096), (4096,), (length, 14336), (1, 32, length, 128), (1, 8, length, 128), (length, 32000)
        x, weight, gate, q, k, logits = (_normal(*shape, grad=False) for shape in shapes)
        angles, targets = _normal(1, length, 128, grad=False), torch.randint(32000, (length,), device=DEVICE)
        loss = cross_entropy.LigerCrossEntropyFunction

        def run():
            scores = logits.clone().requires_grad_()
            return [
                *differentiate(rms_norm.LigerRMSNormFunction, (x, weight), 1e-6),
                *differentiate(swiglu.LigerSiLUMulFunction, (gate, gate)),
                *differentiate(rope.LigerRopeFunction, (q, k), angles.cos(), angles.sin()),
                *_with_gradients(loss.apply(scores * 1, targets, None)[0], [scores]),
            ]

        return run

    return program


def vllm():
    """vLLM's Triton attention: a prefill of this length beside some decodes, with Llama 3 8B's heads."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    def program(length):
        q_lens = [length, *[1] * (length % 23)]
        kv_lens = [length + 100, *[1000] * (length % 23)]
        pages = triton.cdiv(max(kv_lens), 16)
        q, (k, v) = _normal(sum(q_lens), 32, 128, grad=False), _normal(2, 2048, 16, 8, 128, grad=False)
        table = torch.randint(2048, (len(q_lens), pages), dtype=torch.int32, device=DEVICE)
        starts = torch.tensor([0, *q_lens], device=DEVICE).cumsum(0, dtype=torch.int32)
        lengths, out = torch.tensor(kv_lens, dtype=torch.int32, device=DEVICE), torch.empty_like(q)

        def run():
            batch = starts, length, lengths, max(kv_lens)
            unified_attention(q, k, v, out, *batch, 0.088, True, (-1, -1), table, 0, None, None, None)
            return [out]

        return run

    return program


def _add(a, b, c, d, e, f, g, out, count, stride, scale, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if EVEN else at < count
    total = tl.load(a + at * stride, inside) + tl.load(b + at, inside) + tl.load(c + at, inside)
    total += tl.load(d + at, inside) + tl.load(e + at, inside) + tl.load(f + at, inside) + tl.load(g + at, inside)
    tl.store(out + at, total * scale, inside)


PLAIN = triton.jit(_add)
_CONFIGS = [triton.Config({"BLOCK": block}) for block in (128, 256)]
_EVEN = triton.heuristics({"EVEN": lambda named: named["count"] % 256 == 0})
TUNED = _EVEN(triton.autotune(_CONFIGS, key=["stride"])(triton.jit(_add)))
# Its autotune key is the very integer that changes.
TUNED_BY_COUNT = _EVEN(triton.autotune(_CONFIGS, key=["count"])(triton.jit(_add)))


def launch_functions():
    """Return functions of a count, which each launch a kernel of eight tensors."""
    a, b, c, d, e, f, g, out = (_normal(8192, grad=False) for _ in range(8))

    def grid(named):
        return (-(-named["count"] // named["BLOCK"]),)

    return {
        "plain": lambda count: PLAIN[(-(-count // 256),)](a, b, c, d, e, f, g, out, count, 1, 0.5, False, BLOCK=256),
        "autotuned, with heuristics": lambda count: TUNED[grid](a, b, c, d, e, f, g, out, count, 1, 0.5),
        "autotuned on that integer": lambda count: TUNED_BY_COUNT[grid](a, b, c, d, e, f, g, out, count, 1, 0.5),
    }


def launches():
    """Our own small kernels, for the host time of a launch."""
    functions = launch_functions()
    return lambda length: lambda: [torch.tensor(len([launch(length) for launch in functions.values()]))]


PROGRAMS = {program.__name__: program for program in (fla, liger, vllm, launches)}
