"""Manifests as people write and save them: the same ops, or a message with the file, the key and the fix."""

import codecs
import contextlib
import json
import re
import tomllib
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nojit.format.index import Index
from nojit_aot.authoring.targets import TARGET_NAMES, parse_target
from nojit_aot.errors import ManifestError
from nojit_aot.manifest import MAX_MANIFEST_BYTES, read_manifest, read_manifests
from support.mutations import TOML, mutated

MANIFEST = """\
targets = ["cuda:sm90", "tpu:v6e", "cpu"]

[ops.attention]
kernel = "ragged_paged_attention"
dtype = "bfloat16"
q_heads = 32
kv_heads = 8
head_dim = 128
page_size = 16
num_pages = 4096
softmax_scale = 1.0

[ops.attention.buckets]
tokens = [16, 64]
seqs = [8]
pages_per_seq = [1024]

[ops.attention.on.tpu]
page_size = 128
num_pages = [1024, 4096]
buckets.pages_per_seq = [128]
"""


def edited(old, new):
    assert old in MANIFEST
    return MANIFEST.replace(old, new)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("manifests") / "model.toml"

    def read(content, *targets):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return {str(spec.target): spec for spec in read_manifest(path, list(map(parse_target, targets)))}

    return read


def test_overrides_apply_from_the_platform_to_the_target(read):
    specs = read(MANIFEST + '[ops.attention.on."tpu:v6e"]\npage_size = 256', "tpu:v6e:2x2", "tpu:v4", "cuda:sm80")
    assert {target: spec.keys["page_size"] for target, spec in specs.items()} == {
        "tpu:v6e:2x2": 256,
        "tpu:v4": 128,
        "cuda:sm80": 16,
    }
    assert specs["tpu:v4"].name == "model/attention"
    assert specs["tpu:v4"].buckets == {"tokens": (16, 64), "seqs": (8,), "pages_per_seq": (128,)}
    assert (specs["tpu:v4"].static, specs["cuda:sm80"].static) == ({"num_pages": (1024, 4096)}, {})
    assert specs["tpu:v4"].origins["pages_per_seq"] == "ops.attention.on.tpu.buckets.pages_per_seq in model.toml"


SAME = {
    "CRLF": edited("\n", "\r\n"),
    "a byte-order mark": codecs.BOM_UTF8 + MANIFEST.encode(),
    "comments and tabs": "# modèle 模型\n" + edited(" = ", "\t=\t").rstrip(),
    "unsorted and repeated buckets": edited("[16, 64]", "[64, 16, 64]"),
    "unsorted and repeated static sizes": edited("[1024, 4096]", "[4096, 1024, 1024]"),
    "one size without brackets": edited("[8]", "8"),
    "axes in another order": edited("tokens = [16, 64]\nseqs = [8]", "seqs = [8]\ntokens = [16, 64]"),
    "repeated targets": edited('"cpu"', '"cpu", "cuda:sm90"'),
    "a short dtype": edited("bfloat16", "bf16"),
    "an integer for a float": edited("1.0", "1"),
    "a default spelled out": edited("q_heads = 32", "return_lse = false\nq_heads = 32"),
}


@pytest.mark.parametrize("form", SAME)
def test_another_spelling_gives_the_same_ops(read, form):
    assert repr(read(SAME[form])) == repr(read(MANIFEST))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("targets", "target", "target: unknown key; did you mean 'targets'?"),
        ('["cuda:sm90", "tpu:v6e", "cpu"]', "[]", "targets: no target is named; add a line such as"),
        ('["cuda:sm90", "tpu:v6e", "cpu"]', '"cpu"', "targets: expected a list, found 'cpu'"),
        ("sm90", "sm_90", "targets.0: unknown target 'cuda:sm_90'; did you mean 'cuda:sm90'?"),
        ("kernel =", "# kernel =", "ops.attention.kernel: this key is required"),
        ("ragged_paged", "raged_paged", "did you mean 'ragged_paged_attention'?"),
        ("ragged_paged_attention", "no_such_module:OP", "ops.attention.kernel: cannot import 'no_such_module:OP'"),
        ("ragged_paged_attention", "math:pi", "expected 'math:pi' to be a nojit_aot.Op, found a float"),
        ("ragged_paged_attention", "math:sqrt(4)", "ops.attention.kernel: invalid format"),
        ('"ragged_paged_attention"', "[1]", "ops.attention.kernel: expected a string, found [1]"),
        ("q_heads", "qheads", "ops.attention.qheads: unknown key; did you mean 'q_heads'?"),
        ("q_heads = 32", 'q_heads = "32"', "ops.attention.q_heads: expected an integer, found '32'"),
        ("q_heads = 32", "q_heads = true", "ops.attention.q_heads: expected an integer, found True"),
        ("q_heads = 32", "q_heads = 30", "ops.attention.q_heads: expected a multiple of kv_heads = 8"),
        ("bfloat16", "bfloat", "ops.attention.dtype: unknown dtype 'bfloat'; did you mean 'bfloat16'?"),
        ("softmax_scale = 1.0", "", "ops.attention.softmax_scale: this key is required; add it"),
        ("= 1.0", "= nan", "ops.attention.softmax_scale: expected a positive number"),
        ("= 1.0", "= 1,0", "not valid TOML: Expected newline or end of document after a statement (at line 11"),
        ("num_pages = 4096", "", "ops.attention.num_pages: this key is required for cpu, whose shapes are static"),
        ("num_pages = 4096", "num_pages = []", "ops.attention.num_pages: expected at least one size"),
        ("tokens =", "token =", "ops.attention.buckets.token: unknown axis; did you mean 'tokens'?"),
        ("seqs = [8]", "", "ops.attention.buckets.seqs: this axis is required; add seqs = [...]"),
        ("[16, 64]", "[]", "ops.attention.buckets.tokens: expected at least one size"),
        ("[16, 64]", "[16, 0]", "ops.attention.buckets.tokens.1: expected an integer from 1 to 2147483647, found 0"),
        ("[16, 64]", "[16.0]", "ops.attention.buckets.tokens.0: expected an integer, found 16.0"),
        ("on.tpu", "on.tpus", "ops.attention.on.tpus: not a platform or a target; did you mean 'tpu'?"),
        ("on.tpu]\npage_size", 'on."tpu:v4"]\npagesize', 'ops.attention.on."tpu:v4".pagesize: unknown key'),
        ("ops.attention", 'ops."a/b"', "ops.'a/b': expected a printable name with no slash"),
        ("ops.attention", 'ops."\\u001b"', "ops.'\\x1b': expected a printable name"),
    ],
)
def test_a_slip_names_the_file_the_key_and_the_fix(read, old, new, message):
    with pytest.raises(ManifestError, match=r"^\S+model\.toml: ") as caught:
        read(edited(old, new))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "ops: this key is required"),
        (MANIFEST.encode("utf-16"), "not UTF-8 text"),
        (f"# modèle\n{MANIFEST}".encode("cp1252"), "not UTF-8 text .* at byte 5"),
        (edited('"bfloat16"', "“bfloat16”"), "not valid TOML.*line 5"),
        (edited("q_heads = ", "q_heads =\xa0"), r"line 6.*'q_heads =\\xa032'"),
        (MANIFEST + "#" * MAX_MANIFEST_BYTES, "at most 1048576 bytes"),
        (edited("[16, 64]", str([*range(1, 4098)])), "buckets: 4097 combinations are more than the limit of 4096"),
        (edited("[16, 64]", "[" * 5000), "not valid TOML"),
        (MANIFEST + "".join(f"[ops.o{at}]\n" for at in range(2000)), "6003 pairs .* limit of 4096"),
    ],
    ids=lambda value: value[:20] if len(value) < 70 else "",
)
def test_a_file_that_cannot_be_read_or_is_past_a_limit(read, content, message):
    with pytest.raises(ManifestError, match=message):
        read(content)


def test_the_limit_on_a_whole_manifest(read):
    text = edited("[16, 64]", str([*range(1, 4097)])).replace("[1024, 4096]", "1024")
    with pytest.raises(ManifestError, match="69632 buckets in all are more than the limit of 65536"):
        read(text, *TARGET_NAMES, "tpu:v6e:2x2", "tpu:v6e:2x4", "tpu:v5e:2x2")


def test_an_op_without_the_back_end_and_one_that_fails_to_import(project):
    with pytest.raises(ManifestError, match=r"ops.negate.kernel: .* has no back end for cpu"):
        read_manifest(project.declare("cpu", negate="").manifest)
    (project.root / "unfinished.py").write_text("def")
    project.manifest.write_text(edited("ragged_paged_attention", "unfinished:OP"))
    with pytest.raises(ManifestError, match=r"kernel: importing 'unfinished:OP' raised SyntaxError"):
        read_manifest(project.manifest)


def test_folders(tmp_path):
    with pytest.raises(ManifestError, match="there is no manifest"):
        read_manifests([tmp_path])
    for name in ("b.toml", "A.TOML", "b.tunings.json", "._b.toml", "b.toml~", "more/b.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(MANIFEST if name.lower().endswith("toml") and name[0] != "." else "\0")
    specs = read_manifests([tmp_path, tmp_path / "more/../b.toml"], [parse_target("cpu")])
    assert [spec.name for spec in specs] == ["A/attention", "b/attention"]
    with pytest.raises(ManifestError, match=r"more/b\.toml: its ops would have the same names as those in"):
        read_manifests([tmp_path, tmp_path / "more"])


def test_a_manifest_saved_on_another_system_builds_the_same_bundle(built, command):
    text = built.declare("cuda:sm90 cpu", rows=(16, 64)).manifest.read_text().replace("ops.scale", 'ops."échelle"')
    saved = "\ufeff" + text.replace("[16, 64]", "[64, 16, 16]").replace("\n", "\r\n")
    for form, content in (("NFC", text), ("NFD", saved)):
        (folder := built.root / f"模型 [{form}]").mkdir()
        (folder / unicodedata.normalize(form, "modèle.toml")).write_bytes(unicodedata.normalize(form, content).encode())
        command("build", folder, "--out", folder / "包", "--cache", built.cache)
    first, second = (Index(folder) for folder in built.root.glob("*/包"))
    assert first.digest == second.digest
    assert list(first["cpu"].ops) == ["modèle/échelle"]


def as_toml(value, separator="\n"):
    if isinstance(value, dict):
        pairs = separator.join(f"{as_toml(key)} = {as_toml(item, ', ')}" for key, item in value.items())
        return pairs if separator == "\n" else f"{{{pairs}}}"
    if isinstance(value, list):
        return f"[{', '.join(as_toml(item, ', ') for item in value)}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def _imports_nothing_new(text):
    """A kernel with a colon is imported, and a test must not import just any module."""
    return not re.search(r'"kernel" = "[^"]*:', text)


def test_the_undamaged_document_is_valid(read):
    assert read(as_toml(tomllib.loads(MANIFEST))) == read(MANIFEST)


@settings(max_examples=300)
@given(mutated(tomllib.loads(MANIFEST), TOML).map(as_toml).filter(_imports_nothing_new) | st.text() | st.binary())
def test_any_manifest(read, content):
    with contextlib.suppress(ManifestError):
        for spec in read(content).values():
            assert spec.signature.inputs
            assert next(spec.variants()).bucket.keys() == {"tokens", "seqs", "pages_per_seq"}
