"""CUDA ops on JAX arrays. Without a GPU, XLA's CPU back end stands in, and the fake driver runs a toy kernel."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.buffer_callback import buffer_callback

import nojit
from nojit.cuda import jax_buffers
from nojit.tensors import to_torch
from support.fake_gpu import on_gpu
from support.xla_ops import compiles, run_script

pytestmark = pytest.mark.xdist_group("frameworks")

STREAM = 0x77
X = np.arange(5 * 32, dtype=np.float32).reshape(5, 32)


@pytest.fixture
def fake(fake_driver, monkeypatch):
    record = fake_driver.cuLaunchKernelEx

    def launch(*arguments):
        status = record(*arguments)
        if not status and fake_driver.launches[-1].name == "scale_rows":
            x, out, rows, _, _, factor = struct.unpack_from("QQiiif", fake_driver.launches[-1].parameters)
            x, out = (np.frombuffer((ctypes.c_float * (32 * rows)).from_address(at), np.float32) for at in (x, out))
            out[:] = x * np.float32(factor)
        return status

    fake_driver.cuLaunchKernelEx = launch
    monkeypatch.setattr(jax_buffers, "ordinal", lambda array: 0)
    monkeypatch.setattr(jax_buffers, "stream", lambda context: STREAM)
    with jax.default_device(jax.devices("cpu")[0]):
        yield fake_driver


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def either(request):
    return request.getfixturevalue("fake") if request.param == "fake" else None


def arrays(arguments):
    return {name: jnp.array(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()}


def jitted(op, given):
    """The op within a caller's `jit`, its scalars closed over."""
    traced = {name: value for name, value in given.items() if isinstance(value, jax.Array)}
    return jax.jit(lambda traced: op(**given | traced)), traced


def as_numpy(results):
    return [np.asarray(result) for result in jax.tree.leaves(results)]


def test_a_kernel_runs_eagerly_and_under_jit_scan_and_vmap(cuda, either):
    scale, x = cuda.load("model/op"), jnp.array(X)
    np.testing.assert_array_equal(scale(x, 2.0), X * 2)
    np.testing.assert_array_equal(jax.jit(lambda x: scale(scale(x + 1, 2.0).T.T, factor=0.25) - 1)(x), (X + 1) / 2 - 1)
    np.testing.assert_array_equal(jax.lax.scan(lambda x, _: (scale(x, 2.0), None), x, length=3)[0], X * 8)
    np.testing.assert_array_equal(jax.vmap(lambda x: scale(x, 3.0))(jnp.stack([x, -x])), [X * 3, X * -3])
    assert scale(x[:0], 2.0).shape == (0, 32)


def test_equal_scalars_that_a_kernel_tells_apart_are_not_confused(cuda, either):
    scale, x = cuda.load("model/op"), jnp.ones((1, 32))
    assert [np.signbit(scale(x, zero)).all() for zero in (0.0, -0.0)] == [False, True]
    scale(x, 1.0)
    with pytest.raises(nojit.ArgumentError, match="factor: expected a Python float, found bool"):
        scale(x, True)


def test_a_form_that_was_seen_compiles_nothing_and_is_counted(cuda, either):
    scale, x = cuda.load("model/op"), jnp.array(X)
    scale(x, 2.0).block_until_ready()
    with compiles() as events:
        scale(x, 2.0).block_until_ready()
    assert (events, scale.stats()["hits"]) == ([], 2)


def test_the_driver_gets_from_jax_what_it_gets_from_torch(cuda, fake):
    op, arguments = cuda.load("attention"), cuda.example("attention") | {"k_scale": 0.25}
    given = arrays(arguments)
    addresses = {name: value.unsafe_buffer_pointer() for name, value in given.items() if isinstance(value, jax.Array)}
    results = jax.block_until_ready(op(**given))
    assert results[1].unsafe_buffer_pointer() == addresses["kv_cache"]
    addresses |= {"out": results[0].unsafe_buffer_pointer(), "lse": results[2].unsafe_buffer_pointer()}
    from_jax, fake.launches, fake.stream = fake.launches, [], STREAM

    tensors = {name: on_gpu(to_torch(arguments[name], "cpu")) for name in addresses.keys() & arguments.keys()}
    tensors["out"], _, tensors["lse"] = op(**arguments | tensors)
    for ours, theirs in zip(from_jax, fake.launches, strict=True):
        assert ours._replace(parameters=b"") == theirs._replace(parameters=b"")
        for name, address in addresses.items():
            found = ours.parameters.find(address.to_bytes(8, "little"))
            assert found == theirs.parameters.find(tensors[name].data_ptr().to_bytes(8, "little")), name
        # In whole words: the end of one address and the start of the next may spell the same bytes.
        ours_at, theirs_at = (list(memoryview(each.parameters).cast("f")).index(0.25) for each in (ours, theirs))
        assert ours_at == theirs_at
    # An op that has served torch still serves JAX.
    assert jax.block_until_ready(op(**arrays(arguments)))[0].shape == results[0].shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((5, 70))}, nojit.ArgumentError, "logits: expected the dtype float32, found float64"),
        ({"logits": np.zeros((5, 101), np.float32)}, nojit.NoBucketError, "width = 101"),
        ({"row_ke": [1] * 5}, nojit.ArgumentError, "ops/mask: row_ke: expected a JAX or NumPy array, found a list"),
        ({"row_ke": None}, nojit.ArgumentError, "row_ke is missing"),
        ({"row_ke": torch.zeros(5)}, nojit.ArgumentError, "logits: expected a torch tensor on the GPU"),
    ],
)
def test_a_mistake_is_named_and_costs_no_donated_array(cuda, fake, change, error, message):
    given = arrays(cuda.example("mask"))
    with pytest.raises(error, match=message):
        cuda.load("mask")(**given | change)
    assert not given["logits"].is_deleted()


def test_a_donated_array_cannot_be_passed_again(cuda, either):
    op, given = cuda.load("mask"), arrays(cuda.example("mask"))
    op(**given).block_until_ready()
    with pytest.raises(nojit.ArgumentError, match="logits was donated"):
        op(**given)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "bool"])
def test_the_address_of_a_buffer_of_any_dtype_is_found(either, dtype):
    x, found = jnp.array(np.ones(64, dtype)), []
    buffer_callback(lambda context, out, x: found.append(jax_buffers.address(x)), x)(x).block_until_ready()
    assert found == [x.unsafe_buffer_pointer()]


def test_a_traced_scalar_is_refused(cuda, fake):
    with pytest.raises(nojit.ArgumentError, match=r"factor: expected a Python number.*static argument"):
        jax.jit(cuda.load("model/op"))(X, 2.0)


def test_arrays_that_are_not_on_a_gpu_are_refused(cuda, fake_driver):
    scale, x = cuda.load("model/op"), jax.device_put(X, jax.devices("cpu")[0])
    with pytest.raises(nojit.ArgumentError, match="x: expected an array on an NVIDIA GPU"):
        scale(x, 2.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="expected an array on an NVIDIA GPU"):
        jax.jit(lambda x: scale(x, 2.0))(x).block_until_ready()
    with pytest.raises(nojit.ArgumentError, match="expected torch tensors or JAX arrays on the GPU, found ndarray"):
        scale(X, 2.0)
    assert fake_driver.launches == []


def test_the_checked_mode_reads_index_arrays(cuda, either):
    op, arguments = cuda.load("attention", check=True), cuda.example("attention")
    arguments["block_tables"][0, 0] = 24
    with pytest.raises(nojit.ArgumentError, match=r"block_tables\[0, 0\] is 24"):
        op(**arrays(arguments))
    function, traced = jitted(op, arrays(arguments))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"block_tables\[0, 0\] is 24"):
        jax.block_until_ready(function(traced))


def test_each_shard_launches_on_its_own_gpu_and_neither_torch_nor_triton_is_needed(cuda):
    script = """
import sys
sys.modules.update(torch=None, triton=None, nojit_aot=None)
import nojit
from nojit.cuda import driver, launcher

capability = divmod(int(sys.argv[2]), 10)
facts = {"capability": capability, "multiprocessors": 9, "shared_bytes": 1 << 18}
gpus = [type("Gpu", (), {"ordinal": at, **facts}) for at in (0, 1)]
driver.library = lambda: None
driver.device, driver.current_ordinal, driver.version = gpus.__getitem__, lambda: 0, lambda: (13, 0)
launcher.Launchers.__init__ = lambda self, plan, varying, gpu, cubins: vars(self).update(gpu=gpu)
launches = []
launcher.Launchers.make = lambda self, values: lambda *varying: launches.append((self.gpu.ordinal, values["rows"]))
scale = nojit.load(sys.argv[1])["model/op"]
assert "jax" not in sys.modules

import jax
from nojit.cuda import jax_buffers
rows = jax.P("rows")
mesh = jax.make_mesh((2,), ("rows",))
x = jax.device_put(jax.numpy.ones((6, 32)), jax.NamedSharding(mesh, rows))
places = {shard.data.unsafe_buffer_pointer(): shard.device.id for shard in x.addressable_shards}
jax_buffers.ordinal, jax_buffers.stream = lambda buffer: places[jax_buffers.address(buffer)], lambda context: 0
mapped = jax.shard_map(lambda x: scale(x, 2.0), mesh=mesh, in_specs=rows, out_specs=rows)
print(jax.jit(mapped)(x).block_until_ready().shape, sorted(launches))
"""
    arguments = cuda.folder, cuda.target.removeprefix("cuda:sm")
    assert run_script(script, *arguments, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2") == "(6, 32) [(0, 3), (1, 3)]\n"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention", "mask", "nsa"])
def test_an_op_gives_the_reference_eagerly_and_under_jit(cuda, name):
    op, arguments = cuda.load(name), cuda.example(name)
    cuda.assert_right(name, arguments, as_numpy(op(**arrays(arguments))))
    function, traced = jitted(op, arrays(arguments))
    cuda.assert_right(name, arguments, as_numpy(function(traced)))
    # Nothing was donated to the caller's function, so its arguments are as they were.
    assert all(np.asarray(array).tobytes() == arguments[key].tobytes() for key, array in traced.items())


@pytest.mark.gpu
def test_a_step_of_many_layers_keeps_its_caches_in_place_over_changing_batches(cuda):
    """XLA replays such a step as a CUDA graph, and must record it again when an address changes."""
    op = cuda.load("attention")
    step = jax.jit(lambda caches, rest: [op(**rest, kv_cache=cache) for cache in caches], donate_argnums=0)
    for seed in range(8):
        arguments = cuda.example("attention", seed)
        rest = arrays(arguments)
        caches = [jnp.array(arguments["kv_cache"]) for _ in range(6)]
        addresses = [cache.unsafe_buffer_pointer() for cache in caches]
        del rest["kv_cache"]
        for results, address in zip(step(caches, rest), addresses, strict=True):
            assert results[1].unsafe_buffer_pointer() == address
            cuda.assert_right("attention", arguments, as_numpy(results))


@pytest.mark.gpu
def test_a_server_with_neither_torch_nor_triton(cuda, tmp_path):
    script = """
import sys
sys.modules.update(torch=None, triton=None, nojit_aot=None, nojit_kernels=None)
import jax, nojit, numpy as np
mask = nojit.load(sys.argv[1], device=jax.devices()[0])["ops/nsa"]
np.save(sys.argv[2], jax.jit(lambda ids: mask(ids, 3))(np.load(sys.argv[2])))
"""
    arguments = {"block_indices": cuda.example("nsa")["block_indices"], "block_counts": 3}
    np.save(tmp_path / "array.npy", arguments["block_indices"])
    run_script(script, cuda.folder, tmp_path / "array.npy")
    cuda.assert_right("nsa", arguments, [np.load(tmp_path / "array.npy")])


@pytest.mark.gpu
def test_threads_call_at_once(cuda):
    op = cuda.load("attention")

    def serve(seed):
        arguments = cuda.example("attention", seed)
        for _ in range(5):
            cuda.assert_right("attention", arguments, as_numpy(op(**arrays(arguments))))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
