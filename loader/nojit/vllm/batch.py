"""A batch as vLLM describes it, and its schedule."""

from dataclasses import dataclass

from torch import Tensor
from vllm.forward_context import get_forward_context

from nojit.op import LoadedOp
from nojit.step import Step


@dataclass(frozen=True, eq=False)
class Batch:
    """The metadata of a group of layers: views of the buffers that vLLM refills before each forward pass."""

    kv_lens: Tensor  # [seqs]
    page_indices: Tensor  # [seqs, pages_per_seq]
    cu_q_lens: Tensor  # [seqs + 1]
    num_seqs: Tensor  # [1]

    def step(self, op: LoadedOp, tokens: int) -> Step:
        """Return the schedule for `op`'s layers, which the first of them makes in each forward pass.

        A full CUDA graph thus captures the scheduler, and is right whatever the buffers hold when it is replayed. The
        step belongs to the pass, since a drafter runs several passes over one batch and changes its lengths in place.
        """
        steps: dict[object, Step] = get_forward_context().additional_kwargs.setdefault(__name__, {})
        if (key := (self, op, tokens)) not in steps:
            # vLLM rounds the table's width up, past the longest sequence.
            table = self.page_indices[:, : op.buckets["pages_per_seq"][-1]]
            steps[key] = op.schedule(self.kv_lens, table, self.cu_q_lens, self.num_seqs, tokens=tokens)
        return steps[key]
