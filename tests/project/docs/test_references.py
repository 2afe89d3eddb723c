"""All that a page points to exists: pages, headings, files, make's goals, commands and options."""

import itertools
import re
import tomllib
from pathlib import Path

import click
import pytest

from nojit_aot.cli import main
from support.pages import PAGES, ROOT, blocks, commands, tokens

pytestmark = pytest.mark.parametrize("page", PAGES)


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links(page):
    targets = [link.attrs["href"] for link in inline(page, "link_open")]
    for target in (*targets, *(image.attrs["src"] for image in inline(page, "image"))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            path = (ROOT / page).parent / (name or Path(page).name)
            assert path.exists(), target
            assert not anchor or anchor in anchors(path), target


def test_files_goals_and_extras(page):
    text = (ROOT / page).read_text()
    for name in re.findall(r"\b(?:aot|benchmarks|examples|kernels|loader|tests|tools)/[\w./-]+\.(?:py|toml)\b", text):
        assert (ROOT / name).exists()
    for _, arguments in commands(page, "make"):
        assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for named in re.findall(r"(?:[\"`]\.|nojit)\[([\w,]+)\]", text):
        assert set(named.split(",")) <= extras.keys()


def test_commands_and_their_options(page):
    quoted = (code.content.split()[1:] for code in inline(page, "code_inline") if code.content.startswith("nojit "))
    for arguments in (*quoted, *(arguments for _, arguments in commands(page, "nojit"))):
        command, words = main, list(arguments)
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.get_command(None, words.pop(0))
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        own = itertools.takewhile("--".__ne__, words)  # another program's command line may follow
        assert {word for word in own if word.startswith("--")} <= known


def test_blocks_parse(page):
    for block in blocks(page, "python"):
        compile(block, page, "exec")
    for block in blocks(page, "toml"):
        tomllib.loads(block)
