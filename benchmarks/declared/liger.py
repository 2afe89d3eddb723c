"""Launch liger-kernel's RMS norm, with Llama's casts."""

from liger_kernel.ops.rms_norm import _rms_norm_forward_kernel, _str_to_casting_mode
from liger_kernel.ops.utils import calculate_settings


def rms_norm(gpu, params, *, x, weight, eps, out, inverse_rms):
    (tokens, width), (block, warps) = x.shape, calculate_settings(gpu.bucket["width"])
    arrays = out, out.stride(0), x, x.stride(0), weight, 1, inverse_rms, 1
    casts = _str_to_casting_mode["llama"]
    _rms_norm_forward_kernel[(tokens,)](*arrays, width, eps, 0.0, casts, True, block, num_warps=warps)
