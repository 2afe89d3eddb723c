"""Run the public kernels that the sparse ops replace, from a folder of their saved text."""

import importlib.util
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch
import triton

_FOLDER = tempfile.TemporaryDirectory()
_IMPORTS = "import triton\nimport triton.language as tl\n"


def _module(name: str, text: str) -> ModuleType:
    """Import `text` from a file, since Triton reads a kernel's source from there."""
    path = Path(_FOLDER.name, f"{name}.py")
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def candidate_blocks(folder: Path) -> ModuleType:
    """Load vLLM's module from `folder`, without its first line and its import of vLLM."""
    text = (folder / "vllm_candidate_blocks.txt").read_text().partition("\n")[2]
    # Its reduction does not compile for bfloat16. For float32 this changes nothing.
    text = text.replace("tl.reduce(values,", "tl.reduce(values.to(tl.float32),")
    return _module("source_candidates", text.replace("from vllm.triton_utils import tl, triton\n", _IMPORTS))


def _indented(lines: list[str]) -> str:
    """Restore the indentation that ejKernel's web page lost. Each of its branches is one statement."""
    restored, depth, brackets = [], 1, 0
    for line in lines:
        restored.append("    " * depth + line)
        brackets += line.count("(") - line.count(")")
        if not brackets:
            depth = 2 if line.startswith(("if ", "else")) else 1
    return "\n".join(restored).lstrip()


def nsa_block_mask(folder: Path):
    """Load ejKernel's kernel from `folder`. It writes only the listed cells, so each call zeroes a mask first."""
    text = (folder / "ejkernel_nsa_block_mask.txt").read_text()
    lines = text[text.index("def nsa_kernel_mask") : text.index("[docs]")].splitlines()
    kernel = _module("source_nsa", f"{_IMPORTS}@triton.jit\n{_indented(lines)}\n").nsa_kernel_mask

    def run(ids, counts, max_seqlen, block_size):
        batch, tokens, heads, selected = ids.shape
        blocks = triton.cdiv(max_seqlen, block_size)
        mask = torch.zeros((batch, tokens, heads, blocks), dtype=torch.bool, device=ids.device)
        counted = isinstance(counts, torch.Tensor)
        kernel[tokens, batch, heads * selected](ids, counts, mask, tokens, heads, selected, block_size, blocks, counted)
        return mask

    return run
