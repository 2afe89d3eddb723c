"""Record and build Triton kernels within a test's own process."""

import torch
import triton

from nojit.triton.recorder import Recorder
from nojit_aot import recording
from nojit_aot.build import build
from nojit_aot.manifest import read_manifests
from nojit_aot.manifest.recordings import journal_path
from support import recorded_kernels as kernels


def forget():
    """Empty Triton's caches in memory, as a new process has them."""
    for value in vars(kernels).values():
        while isinstance(value, triton.runtime.KernelInterface):
            getattr(value, "device_caches", getattr(value, "cache", {})).clear()
            vars(value).pop("do_bench", None)  # an autotuner keeps that of the first driver
            value = value.fn


class Workshop:
    """Records functions in this process, and builds the recording."""

    def __init__(self, folder, cache):
        self.file, self.bundle, self._cache = folder / "server.toml", folder / "bundle", cache

    def record(self, program, known_choices=None):
        forget()
        recorder = Recorder(journal_path(self.file), known_choices)
        try:
            program()
        finally:
            recorder.stop()
            forget()
        return recording.merge(self.file)

    def build(self):
        self.built = build(read_manifests([self.file]), self.bundle, jobs=2, cache=self._cache)
        return self.bundle


def usual_traffic(make):
    for case in kernels.CASES:
        for count in (256, 2048):
            case(make, count)
    kernels.scale(make, 256, bias=True)
    for case in (kernels.total, kernels.fill, kernels.copy):
        case(make, 40)
    for warps in (2, 4, 8):
        kernels.options_kernel[(1,)](make(torch.zeros(1)), num_warps=warps)
    kernels.mixed(make, 7, function=kernels.helpers.square, sign=kernels.Sign.KEEP)
