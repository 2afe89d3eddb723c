import jax
import numpy as np
import pytest
import torch

import nojit
from nojit.tensors import to_torch
from nojit.xla.padding import Fit
from nojit.xla.tensors import TENSOR_DTYPES, _as_array
from support.xla_ops import TABLES, compiles, specs_of, store_example, store_reference, write_bundle


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    return nojit.load(write_bundle(folder, specs_of(folder, {"store": TABLES["store"]})))["toy/store"]


def as_tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


@pytest.mark.parametrize("rows", [0, 3, 8])
def test_tensors_come_back_as_tensors_and_are_updated_in_place(store, rows):
    arrays = store_example(rows, 3)
    tensors = as_tensors(arrays)
    tensors["new"] = tensors["new"].T.contiguous().T.requires_grad_()
    view = tensors["cache"][:]
    with compiles() as events:
        out, cache = store(*tensors.values(), scale=2.0)
    expected_out, expected_cache = store_reference(**arrays, scale=2.0)
    assert cache is tensors["cache"]
    assert torch.equal(out, torch.tensor(expected_out))
    assert torch.equal(view, torch.tensor(expected_cache))
    assert not events


def test_only_a_tensor_that_is_written_or_padded_is_copied(store, monkeypatch):
    put, pad = [], Fit.pad
    monkeypatch.setattr(Fit, "pad", lambda fit, given: put.append(pad(fit, given)) or put[-1])

    def shared(rows):
        tensors = as_tensors(store_example(rows, 3))
        store(**tensors)
        return {name for name in ("new", "cache") if any(np.shares_memory(tensors[name], array) for array in put)}

    assert shared(8) == {"new"}
    assert shared(3) == set()


def test_a_cache_that_is_an_array_is_donated_as_ever(store):
    arrays = store_example(3, 3)
    given = jax.device_put(arrays["cache"])
    out, cache = store(**as_tensors(arrays) | {"cache": given})
    assert isinstance(out, torch.Tensor)
    assert given.is_deleted()
    np.testing.assert_array_equal(cache, store_reference(**arrays)[1])


@pytest.mark.parametrize("dtype", sorted(TENSOR_DTYPES))
def test_every_dtype_crosses_without_a_copy(dtype):
    tensor = torch.tensor([0, 1, 3]).to(getattr(torch, dtype))
    array = _as_array("x", tensor)
    assert (array.dtype.name, array.tolist()) == (dtype, tensor.tolist())
    assert (to_torch(array).dtype, array.ctypes.data) == (tensor.dtype, tensor.data_ptr())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"new": torch.empty(3, 4, device="meta")}, "new: expected a dense tensor on the CPU"),
        ({"new": torch.zeros(3, 4).half()}, "new: expected the dtype float32, found float16"),
        ({"cache": torch.zeros(4).expand(16, 4)}, "must not overlap"),
        ({"scale": torch.tensor(2.0)}, "scale: expected a Python float"),
    ],
)
def test_a_wrong_tensor_is_refused(store, wrong, message):
    with pytest.raises(nojit.ArgumentError, match=message):
        store(**as_tensors(store_example(3, 3)) | wrong)


@pytest.fixture(scope="module")
def increment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("increment")
    table = 'kernel = "support.xla_ops:INCREMENT"\nbuckets = { rows = 4, columns = 2 }'
    return nojit.load(write_bundle(folder, specs_of(folder, {"increment": table})))["toy/increment"]


@pytest.mark.parametrize("convert", [torch.tensor, jax.device_put])
@pytest.mark.parametrize("rows", [3, 4])
@pytest.mark.parametrize("strides", [(0, 1), (1, 1)])
def test_a_refused_call_changes_no_argument(increment, convert, rows, strides):
    first, memory = convert(np.zeros((rows, 2), np.float32)), torch.zeros(8)
    with pytest.raises(nojit.ArgumentError, match="second is written, so its elements must not overlap"):
        increment(first, memory.as_strided((rows, 2), strides))
    assert not np.asarray(first).any()
    assert not memory.any()


def test_written_tensors_may_interleave_but_not_overlap(increment):
    memory = torch.zeros(4, 4)
    with pytest.raises(nojit.ArgumentError, match="first and second are both written"):
        increment(memory[:, :2], memory[:, 1:3])
    increment(memory[:, :2], memory[:, 2:])
    assert memory.tolist() == [[1, 1, 2, 2]] * 4


def test_a_flattened_tensor_is_updated_in_place(increment):
    first, second = torch.zeros(3, 2), torch.zeros(6)
    increment(first, second)
    assert (first.tolist(), second.tolist()) == ([[1, 1]] * 3, [2] * 6)
