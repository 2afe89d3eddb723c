"""The build side of nojit. These names are what the author of an op needs; importing them loads no compiler."""

from nojit.attention_layers import AttentionLayer, ModelAttention, manifest_lines
from nojit.format.dtypes import ITEMSIZES
from nojit.format.expr import Expr
from nojit.format.schema import Count, SchemaError, decode
from nojit.format.signature import Array, Rule, Scalar, Signature
from nojit.format.stage import Stage
from nojit.vllm.coverage import Limits as VllmLimits
from nojit.vllm.coverage import ServedLayer as VllmLayer
from nojit.xla.chips import CHIPS as TPU_CHIPS
from nojit_aot.authoring.leaves import Leaf
from nojit_aot.authoring.op import Gpu, Op, Stages, Tuner, Xla, dtype_among
from nojit_aot.authoring.step import jax_step
from nojit_aot.authoring.step_logs import StepLog
from nojit_aot.authoring.symbolic import Size, Sym, cdiv, element, expr_of, maximum, minimum, symbols
from nojit_aot.authoring.targets import CudaArch, Target
from nojit_aot.errors import LogError, ModelError
from nojit_aot.tuning.batches import Arguments, Batches, input_sets

__all__ = [
    "ITEMSIZES",
    "TPU_CHIPS",
    "Arguments",
    "Array",
    "AttentionLayer",
    "Batches",
    "Count",
    "CudaArch",
    "Expr",
    "Gpu",
    "Leaf",
    "LogError",
    "ModelAttention",
    "ModelError",
    "Op",
    "Rule",
    "Scalar",
    "SchemaError",
    "Signature",
    "Size",
    "Stage",
    "Stages",
    "StepLog",
    "Sym",
    "Target",
    "Tuner",
    "VllmLayer",
    "VllmLimits",
    "Xla",
    "cdiv",
    "decode",
    "dtype_among",
    "element",
    "expr_of",
    "input_sets",
    "jax_step",
    "manifest_lines",
    "maximum",
    "minimum",
    "symbols",
]
