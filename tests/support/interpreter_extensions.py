"""What our kernels need and Triton's interpreter lacks."""

import re
from types import SimpleNamespace

import numpy as np

_UPDATES = {"st.shared.b32": None, "red.shared.add.u32": np.add, "red.shared.or.b32": np.bitwise_or}
_POISON = 0x5A5A5A5A


def extend_interpreter():
    from triton.runtime import interpreter

    memory = SharedMemory()

    def inline_asm(self, asm, constraints, operands, types, is_pure, pack):
        arrays = [operand.data for operand in operands]
        if asm.startswith("tanh.approx.f32"):
            result = interpreter.TensorHandle(np.tanh(*arrays), interpreter.tl.float32)
        else:
            result = interpreter.TensorHandle(memory.execute(asm, *arrays), interpreter.tl.int32)
        return SimpleNamespace(get_result=lambda at: result)

    interpreter.InterpreterBuilder.create_inline_asm = inline_asm
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves


class SharedMemory:
    """The PTX of `nojit_kernels.common.triton.shared`. An access outside the array raises."""

    def execute(self, asm, address=None, value=None, mask=None):
        if declared := re.search(r"\.shared .*\[(\d+)\]", asm):
            self.words = np.full(int(declared[1]), _POISON, np.int32)
            return np.zeros(1, np.int32)
        instruction, index = re.search(r"\w+\.shared\S+", asm)[0], address.astype(np.uint32) // 4
        if instruction == "ld.shared.b32":
            return self.words[index]
        index, value, mask = np.broadcast_arrays(index, value, mask != 0)
        if update := _UPDATES[instruction]:
            update.at(self.words, index[mask], value[mask])
        else:
            self.words[index[mask]] = value[mask]
        return address


def _reduce_by_halves(self, tensors):
    """Its own calls the combining function once for each element."""
    (tensor,) = tensors
    data = tensor.handle.data
    while data.shape[self.axis] > 1:
        halves = (self.to_tensor(half, tensor.dtype) for half in np.split(data, 2, self.axis))
        data = self.combine_fn.fn(*halves).handle.data
    return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), tensor.dtype)]
