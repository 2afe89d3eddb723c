"""Each GPU gets a target that it can run, and no more programs than it can hold at once."""

import pytest

from nojit.cuda import compatibility, driver
from nojit.format.expr import evaluate
from nojit.format.plan import MULTIPROCESSORS
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda.trace import trace
from nojit_aot.backends.cuda.triton_private import toolchain
from nojit_aot.cli import tune
from nojit_aot.errors import TuningError
from support.bundles import write_spec
from support.fake_gpu import FakeDriver

LLAMA = {"dtype": "bfloat16", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16, "softmax_scale": 0.1}
BUCKET = {"tokens": 256, "seqs": 8, "pages_per_seq": 64}
# A multiprocessor's shared memory, from the CUDA programming guide. Each block takes 1 KiB beside its own.
SHARED_KIB = {"sm80": 164, "sm86": 100, "sm89": 100, "sm90": 228, "sm103": 228, "sm120": 100, "sm121": 100}


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        *((arch, {}) for arch in SHARED_KIB if arch != "sm90"),
        ("sm80", {"q_heads": 128, "kv_heads": 1}),
        ("sm86", {"head_dim": 64}),
        ("sm86", {"head_dim": 64, "q_heads": 64, "kv_heads": 1}),
        ("sm89", {"kv_dtype": "float8_e4m3fn"}),
        ("sm89", {"dtype": "float32"}),
        ("sm90", {"dtype": "float32"}),
        ("sm90", {"dtype": "float32", "head_dim": 64}),
    ],
    ids=str,
)
def test_two_programs_share_a_multiprocessor_exactly_where_they_fit(tmp_path, arch, keys):
    spec = write_spec(tmp_path, f"cuda:{arch}", "ragged_paged_attention", BUCKET, **LLAMA | keys)
    _, attend = trace(spec, BUCKET).launches
    fit = SHARED_KIB[arch] * 1024 // (attend.kernel.compile().metadata.shared + 1024)
    assert evaluate(attend.grid[0], {MULTIPROCESSORS: 1}) == min(fit, 2)


@pytest.mark.parametrize(
    ("arch", "kernel", "keys"),
    [
        ("sm80", "ragged_paged_attention_readonly", {"batch_invariant": True}),
        ("sm86", "paged_attention", {"dtype": "float32", "head_dim": 256}),
        ("sm90", "paged_attention", {"kv_dtype": "float8_e4m3fn", "alibi": True}),
        ("sm90", "ragged_paged_attention_readonly", {"batch_invariant": True, "head_dim": 256}),
    ],
    ids=str,
)
def test_a_step_compiles_and_its_programs_fit_a_multiprocessor(tmp_path, arch, kernel, keys):
    bucket = {axis: bound for axis, bound in BUCKET.items() if axis != "tokens" or kernel != "paged_attention"}
    schedule, layer = write_spec(tmp_path, f"cuda:{arch}", kernel, bucket, **LLAMA | keys).parts()
    attend, finish = trace(layer, bucket).launches
    for launch in (*trace(schedule, bucket).launches, finish):
        assert launch.kernel.compile().asm["cubin"]
    fit = SHARED_KIB[arch] * 1024 // (attend.kernel.compile().metadata.shared + 1024)
    assert 1 <= evaluate(attend.grid[0], {MULTIPROCESSORS: 1}) <= fit


@pytest.mark.parametrize(
    ("capability", "chip"),
    [
        *((arch.capability, chip) for chip, arch in CUDA_ARCHS.items()),
        (87, "sm86"),
        (75, None),
        (101, None),
        (122, None),
    ],
)
def test_tune_chooses_the_newest_target_that_the_loader_accepts(monkeypatch, capability, chip):
    FakeDriver(capabilities=[divmod(capability, 10)]).install(monkeypatch)
    accepted = [
        name
        for name, arch in CUDA_ARCHS.items()
        if compatibility.refusal(toolchain(arch.capability), [], driver.device(0)) is None
    ]
    assert accepted[-1:] == [chip] * bool(chip)
    if chip:
        assert tune._own_target().chip == chip
    else:
        with pytest.raises(TuningError, match="found compute capability"):
            tune._own_target()
