from types import SimpleNamespace

import pytest

import nojit
from nojit.attention_layers import AttentionLayer, AttentionOps
from support.bundles import write_spec

LAYER = AttentionLayer(4, 2, 32, 0.25)


class Op(SimpleNamespace):
    __hash__ = object.__hash__


def test_an_op_with_no_causal_mask_fits_no_layer_and_one_from_an_older_bundle_does(tmp_path):
    keys = {key: value for key, value in LAYER._asdict().items() if value} | {"dtype": "bfloat16", "page_size": 16}
    buckets = {"tokens": 16, "seqs": 2, "pages_per_seq": 4}
    spec = write_spec(tmp_path, "cuda:sm90", "ragged_paged_attention", buckets, **keys, causal=False)
    op = Op(name="op", signature=spec.signature, params=dict(vars(spec.params)))
    with pytest.raises(nojit.IncompatibleBundleError, match="built with causal = False"):
        AttentionOps({"op": op}, "").find(LAYER, "bfloat16")
    del op.params["causal"]
    assert AttentionOps({"op": op}, "").find(LAYER, "bfloat16") is op
