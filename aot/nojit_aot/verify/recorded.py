"""Check each cubin of a recorded kernel against the machine code that Triton's JIT makes. This needs no GPU."""

from collections.abc import Iterator

import nojit
from nojit.cuda.cubin import machine_code_digest
from nojit.format.blobs import read_blob
from nojit.format.index import Index
from nojit.format.recorded import Recorded, VariantTable, parse_blob
from nojit_aot.workers.job import Job
from nojit_aot.workers.pool import Pool

_JOBS = "nojit_aot.backends.cuda.recorded"


def cannot_check(pool: Pool, recorded: Recorded) -> str | None:
    """Say why this machine cannot compile the recorded kernels, or return None."""
    found, _ = pool.run_one(Job("Triton", f"{_JOBS}:check_toolchain", (recorded.toolchain,)))
    return str(found).removeprefix("Triton: ") if isinstance(found, nojit.Error) else None


def check_kernels(pool: Pool, index: Index, recorded: Recorded) -> Iterator[tuple[str, int, list[str]]]:
    """Yield each kernel's name, its number of variants, and what is wrong with them."""
    kernels = sorted(recorded.kernels.values(), key=lambda kernel: kernel.name)
    problems: list[list[str]] = [[] for _ in kernels]
    counts, jobs, built = [], [], {}
    for kernel, own in zip(kernels, problems, strict=True):
        source = read_blob(index.folder, kernel.source).decode()
        variants = parse_blob(VariantTable, kernel.table, read_blob(index.folder, kernel.table)).variants
        counts.append(len(variants))
        for variant in variants:
            label = f"{variant.kind} variant {variant.specialization.digest()[:8]}"
            jobs.append(Job(label, f"{_JOBS}:jit_code", (source, variant.specialization, recorded.toolchain.arch)))
            code = machine_code_digest(read_blob(index.folder, kernel.cubin_of(variant).cubin))
            built[id(jobs[-1])] = own, code
            if variant.jit_code not in (None, code):
                own.append(f"{label}: its machine code is not what the JIT made when it was recorded")
    for job, (found, _) in pool.run(jobs, keep_going=True):
        own, code = built[id(job)]
        if found != code:
            own.append(
                str(found) if isinstance(found, nojit.Error) else f"{job.label}: its machine code is not the JIT's"
            )
    return zip((kernel.name for kernel in kernels), counts, map(sorted, problems), strict=True)
