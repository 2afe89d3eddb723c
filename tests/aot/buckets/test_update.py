import json
import sys
import tomllib
from pathlib import Path

import pytest

STEPS = '{"q_lens": [1, 30], "kv_lens": [17, 3000]}\n{"q_lens": [100], "kv_lens": [100]}\n'
KEYS = """\
# A model.
targets = ["cuda:sm90", "tpu:v6e"]

[ops.attention]
kernel = "ragged_paged_attention"
dtype = "bfloat16"
q_heads = 4
kv_heads = 2
head_dim = 128
page_size = 32  # in tokens
num_pages = 512
softmax_scale = 0.1
"""
MANIFEST = f"""{KEYS}
[ops.attention.buckets]
tokens = [16, 2048]  # by doubling
seqs = [8, 256]
pages_per_seq = [
    96,  # most chats
    1024,
]

# Larger pages.
[ops.attention.on.tpu]
page_size = 128
buckets.pages_per_seq = [128]
"""


@pytest.fixture
def update(plan):
    def run(text, *options, log=STEPS, status=0):
        Path("m.toml").write_bytes(text.encode())
        result = plan(log, "--update", "m.toml", *options, status=status)
        return Path("m.toml").read_bytes().decode(), result.stderr

    return run


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_axes_that_were_asked_for_change(update, newline):
    before = MANIFEST.replace("\n", newline)
    after, notes = update(before, "--buckets", 2)
    assert after == before.replace("[16, 2048]", "[32, 104]")
    assert "cuda:sm90: 8 artifacts; the largest tokens fell from 2048 to 104" in notes


def test_buckets_are_multiples_of_what_the_op_declares(update):
    text = 'targets = ["cuda:sm90"]\n[ops.op]\nkernel = "support.host_ops:IN_EIGHTS"\nbuckets.rows = [8]\n'
    after, _ = update(text, "--buckets", 2, "--multiple", 3, log="rows\n8\n80\n")
    assert after == text.replace("[8]", "[24, 96]")


def test_pages_are_the_manifest_s_and_comments_in_a_list_stay(update):
    after, notes = update(MANIFEST, "--buckets", "pages_per_seq=2")
    assert after == MANIFEST.replace("    96,", "    8,\n    96,").replace("    1024,\n", "")
    assert "pages_per_seq still comes from ops.attention.on.tpu.buckets.pages_per_seq" in notes


@pytest.mark.parametrize(("scope", "pages"), [("tpu", [24]), ("tpu:v6e", [24]), ("cuda", [96])])
def test_an_override_is_planned_in_its_own_pages(update, scope, pages):
    after, _ = update(MANIFEST, "--buckets", "pages_per_seq=1", "--on", scope)
    op = tomllib.loads(after)["ops"]["attention"]
    assert op["on"][scope]["buckets"] == {"pages_per_seq": pages}
    assert op["buckets"]["pages_per_seq"] == [96, 1024]


@pytest.mark.parametrize(
    "table",
    [
        "buckets = { tokens = 16, seqs = [8], pages_per_seq = [8] }\n",
        "buckets.tokens = [16]\nbuckets.seqs = [8]\nbuckets.pages_per_seq = [8]\n",
    ],
)
def test_inline_and_dotted_tables_are_updated(update, table):
    after, _ = update(KEYS + table, "--buckets", 2)
    assert tomllib.loads(after)["ops"]["attention"]["buckets"] == {
        "tokens": [32, 104],
        "seqs": [8],
        "pages_per_seq": [8],
    }


def test_a_link_and_a_mode_are_kept(plan):
    Path("real.toml").write_text(MANIFEST)
    Path("real.toml").chmod(0o600)
    Path("m.toml").symlink_to("real.toml")
    plan(STEPS, "--buckets", 2, "--update", "m.toml")
    assert "[32, 104]" in Path("real.toml").read_text()
    assert Path("real.toml").stat().st_mode & 0o777 == 0o600


TPU_OP = {"hits": 1, "sizes": {"pages_per_seq": [[3, 1]]}, "params": {"page_size": 128}}
MANY_SIZES = "tokens\n" + "".join(f"{8 * size}\n" for size in range(1, 1100))
TWO_OPS = MANIFEST + MANIFEST.split("\n", 2)[2].replace("ops.attention", "ops.local")


@pytest.mark.parametrize(
    ("text", "log", "options", "message"),
    [
        (MANIFEST, json.dumps({"format": 1, "ops": {"m/attention": TPU_OP}}), [1], "counts with page_size = 128"),
        (MANIFEST, "rows\n1\n", [1], "has the axes tokens, seqs, pages_per_seq"),
        (MANIFEST, MANY_SIZES, [1050], "more than the limit"),
        (MANIFEST, STEPS, [1, "--op", "attn"], "it has no op 'attn'"),
        (TWO_OPS, STEPS, [1], "choose one with --op"),
    ],
    ids=range(5),
)
def test_a_refused_update_leaves_the_file_alone(update, text, log, options, message):
    after, error = update(text, "--buckets", *options, log=log, status=1)
    assert after == text
    assert message in error


def test_a_missing_library_names_the_extra(update, monkeypatch):
    monkeypatch.delitem(sys.modules, "nojit_aot.buckets.update", raising=False)
    monkeypatch.setitem(sys.modules, "tomlkit", None)
    assert "nojit[plan]" in update(MANIFEST, "--buckets", 2, status=1)[1]
