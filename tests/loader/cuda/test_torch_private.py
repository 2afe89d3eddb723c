"""torch still has the private names that a CUDA call uses. Other tests without a GPU replace them with stand-ins."""

import ast
import inspect

import pytest
import torch

from nojit.cuda import torch_private

needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


def missing_names():
    """Each dotted name in the module's source that starts at a module, and that cannot be looked up."""
    modules = {name: value for name, value in vars(torch_private).items() if inspect.ismodule(value)}
    missing = set()
    for node in ast.walk(ast.parse(inspect.getsource(torch_private))):
        if isinstance(node, ast.Attribute) and (parts := ast.unparse(node).split("."))[0] in modules:
            try:
                if all(map(str.isidentifier, parts)):
                    eval(ast.unparse(node), dict(modules))
            except AttributeError:
                missing.add(parts[-1])
    return missing


@needs_cuda_build
def test_every_private_name_exists():
    assert missing_names() == set()
    assert all(map(callable, torch_private.cuda_calls()))


@pytest.mark.parametrize(
    ("module", "name"), [(torch._C, "_cuda_getCurrentRawStream"), (torch._C._dynamo.guards, "TensorGuards")]
)
def test_a_name_that_torch_drops_is_noticed(monkeypatch, module, name):
    monkeypatch.delattr(module, name, raising=False)
    assert name in missing_names()


def test_the_tensor_check_still_tells_tensors_apart():
    is_alike = torch_private.likeness_check([torch.zeros(2, 3)])
    assert is_alike(torch.ones(2, 3))
    others = torch.zeros(3, 3), torch.zeros(3, 2).T, torch.zeros(2, 3).int(), torch.zeros(2, 3, device="meta")
    assert not any(map(is_alike, others))
