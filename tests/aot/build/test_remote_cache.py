"""The cache on S3, through the real s3fs, against a small server on loopback."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from nojit_aot.build import cache

pytest.importorskip("s3fs")

URL, KEYS = "s3://team/nojit", [str(digit) * 64 for digit in range(3)]
IMPATIENT = "import s3fs; from nojit_aot.build import cache; cache.FIRST_REQUEST_SECONDS = 1"


class Bucket(BaseHTTPRequestHandler):
    """As for a user without s3:ListBucket, to whom S3 answers a miss with 403."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.server.is_silent:
            self.rfile.read()  # until the client gives up
        else:
            self.answer(self.server.objects.get(self.path) if "read" in self.server.allowed else None)

    do_HEAD = do_GET

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if "write" in self.server.allowed:
            self.server.objects[self.path] = content
        self.answer(b"" if "write" in self.server.allowed else None)

    def answer(self, content):
        self.send_response(403 if content is None else 200)
        if content is None:
            content = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def use_endpoint(monkeypatch, tmp_path):
    """With dummy credentials, so that nothing looks for real ones."""

    def use(port):
        settings = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{port}"})

    return use


@pytest.fixture
def bucket(use_endpoint):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects, server.allowed, server.is_silent = {}, {"read", "write"}, False
        use_endpoint(server.server_port)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def silent_server(use_endpoint):
    with socket.create_server(("127.0.0.1", 0)) as server:
        use_endpoint(server.getsockname()[1])
        yield


def test_a_403_on_a_miss_is_a_miss(bucket, caplog):
    cache.Store(URL).put(KEYS[0], b"old")
    store = cache.Store(URL)
    assert [store.get(KEYS[1]), store.get(KEYS[0])] == [None, b"old"]
    store.put(KEYS[1], b"new")
    assert [store.get(key) for key in KEYS] == [b"old", b"new", None]
    assert caplog.messages == []


@pytest.mark.parametrize(("allowed", "denied"), [({"read"}, "write"), ({"write"}, "read"), (set(), "write")])
def test_a_real_denial_gives_one_warning_and_ends_only_what_was_denied(bucket, caplog, allowed, denied):
    cache.Store(URL).put(KEYS[0], b"old")
    bucket.allowed, store = allowed, cache.Store(URL)
    for key in KEYS[1:]:
        assert store.get(key) is None
        store.put(key, b"new")
    assert store.get(KEYS[0]) == (b"old" if "read" in allowed else None)
    assert len(bucket.objects) == (3 if "write" in allowed else 1)
    (warning,) = caplog.messages
    assert warning.startswith(f"cannot {denied} the cache at {URL} (PermissionError")


def test_a_server_that_falls_silent_is_given_up_after_one_wait(bucket, monkeypatch, caplog):
    store = cache.Store(URL)
    monkeypatch.setattr(cache, "LATER_REQUEST_SECONDS", 0.25)
    store.put(KEYS[0], b"old")
    bucket.is_silent = True
    assert store.get(KEYS[0]) is None
    store.put(KEYS[1], b"new")
    assert len(bucket.objects) == 1
    (warning,) = caplog.messages
    assert f"cannot read or write the cache at {URL} (TimeoutError: no answer within 0.25 s)" in warning


def test_a_build_ends_beside_a_silent_server(project, silent_server):
    output = project.run("build", project.declare("tpu:v6e").manifest, "--lower-only", "--cache", URL, before=IMPATIENT)
    assert output.count("no answer within 1 s") == output.count("the cache") == 1
    assert "Traced 1 buckets" in output


def test_pruning_gives_up_on_a_silent_server(project, silent_server):
    assert "no answer within 1 s" in project.run("cache", "prune", "--cache", URL, before=IMPATIENT, status=1)
