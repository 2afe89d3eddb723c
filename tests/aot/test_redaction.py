"""No part of a URL's secret is printed, by us or by a library."""

import re
import socket
from urllib.parse import quote, unquote

import pytest

from nojit_aot.redaction import redact, redact_url

# Every secret is made of these words, which nothing else prints.
LEAK = re.compile("zqxj|vkwp|ÿþðß|%c3%bf", re.IGNORECASE)
PASSWORDS = ["Zqxj/Vkwp", "Zqxj+Vkwp==", "Zqxj@Vkwp", "Zqxj::Vkwp", "Zqxj Vkwp", "Zqxj%2FVkwp", "ÿþðß", "a://Zqxj"]
URLS = {f"s3://user:{password}@team/nojit": "s3://team/nojit" for password in PASSWORDS} | {
    "s3://user:Zqxj?Vkwp@team/nojit": "s3://",
    "s3://user:Zqxj#Vkwp@team/nojit": "s3://",
    "https://ZqxjVkwp@host/c": "https://host/c",
    "https://host/c?sp=r&sig=Zqxj%2BVkwp": "https://host/c",
    "https://host/c?user=a@b&sig=Zqxj": "https://",
    "https://host/c#Zqxj": "https://host/c",
    "simplecache::s3://user:Zqxj/Vkwp@team/nojit": "simplecache::s3://team/nojit",
    "dir://c::ftp://user:Zqxj@a/b::ftp://user:Vkwp@host/c": "dir://host/c",
    "user:Zqxj@host:8786": "host:8786",
}

# A file system that quotes its URL in every way that a library can.
TALKATIVE = """
import logging, warnings, fsspec
logging.basicConfig(level=logging.DEBUG)

class Talkative(fsspec.AbstractFileSystem):
    def info(self, path, **options):
        warnings.warn(f"warned of {path}")
        logging.getLogger("their.child").debug("asked for %r", path)
        try:
            raise ValueError(f"first cause: {path.upper()}")
        except ValueError:
            logging.getLogger("their").exception("failed")
            raise RuntimeError(f"no such place: {path}")

    cat_file = makedirs = ls = exists = lambda self, path, **options: self.info(path)

fsspec.register_implementation("talk", Talkative)
"""


@pytest.mark.parametrize("url", URLS)
def test_a_secret_is_hidden_however_it_is_cut_or_encoded(url):
    assert redact_url(url) == URLS[url]
    for form in (url, url.lower(), unquote(url), quote(unquote(url)), " ".join(re.split(r"[:/@?=]", url))):
        assert LEAK.search(form)
        hidden = redact(f"Cannot connect to {form!r} (refused)", url)
        assert not LEAK.search(hidden)
        assert re.fullmatch(r"Cannot connect to .* \(refused\)", hidden)


def test_a_short_secret_and_the_start_of_a_long_one_are_hidden():
    assert redact("bad host a:b@c", "ftp://a:b@c") == "bad host ***"
    assert redact("bad port '12345...'", "ftp://a:1234567890/b@c") == "bad port ***"


@pytest.mark.parametrize("url", ["/home/me@corp/cache?", "s3://team/nojit", "tcp://127.0.0.1:8786"])
def test_a_location_with_no_secret_is_shown(url):
    assert redact_url(url) == redact(url, url) == url


@pytest.mark.parametrize(("arguments", "status"), [("cache prune", 1), ("build toy.toml --lower-only", 0)])
def test_a_cache_s_library_cannot_print_the_secret(project, arguments, status):
    url = "talk://user:Zqxj/Vkwp@team/nojit?sig=ÿþðß"
    project.declare("tpu:v6e")
    command = project.start(*arguments.split(), before=TALKATIVE, NOJIT_CACHE=url, NOJIT_TRACEBACK="1")
    output, _ = command.communicate()
    assert command.returncode == status, output
    assert not LEAK.search(output)
    assert "the cache at talk://team/nojit (RuntimeError: no such place: ***)" in output
    assert all(f"{words} ***" in output for words in ("warned of", "asked for", "first cause:"))


@pytest.mark.parametrize("start", ["tcp://user:Zqxj/Vkwp", "user:Zqxj", "ws://user:Zqxj%2FVkwp"])
def test_a_scheduler_s_secret_is_not_printed(project, start):
    pytest.importorskip("distributed")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}"
        arguments = "build", project.declare("tpu:v6e").manifest, "--lower-only", "--scheduler", f"{start}@{place}"
        settings = {"NOJIT_TRACEBACK": "1", "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
        output, _ = project.start(*arguments, **settings).communicate()
    assert re.search(rf"Error: the Dask cluster at (\w+://)?{place}: ", output)
    assert not LEAK.search(output)
