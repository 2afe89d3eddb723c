"""The README and docs/, taken apart so that tests can run what they show."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def commands(page, program):
    """The lines of the page's shell blocks that run this program, each as its variables and its arguments."""
    typed = (line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ "))
    found = []
    for line in (*"".join(blocks(page, "sh")).splitlines(), *typed):
        words = shlex.split(line, comments=True)
        first = next((at for at, word in enumerate(words) if "=" not in word), 0)
        if words and Path(words[first]).name == program:
            found.append((dict(word.split("=", 1) for word in words[:first]), words[first + 1 :]))
    return found


def run_nojit(folder, variables, arguments):
    """As in a shell in `folder`, which also holds the cache. Returns what it printed."""
    path = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), *sys.path]))
    environment = os.environ | variables | {"PYTHONPATH": path, "NOJIT_CACHE": str(folder / "cache")}
    line = [sys.executable, "-m", "nojit_aot", *map(str, arguments)]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
