"""`nojit sweep`, against a stand-in for vLLM on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer key"
        self._answer(200 if is_known else 401, {"data": [{"id": "tiny", "max_model_len": 300}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self._answer(self.server.status if "bad_words" in body else 200, {"error": "no bad words here"})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status, server.url = [], 400, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_it_reaches_each_limit_and_passes_none(server, command):
    output = command("sweep", server.url, "--api-key", "key", "--max-num-seqs", 50, "--max-logprobs", 5)
    assert output.count("no bad words here") == 1
    assert f"Sent {len(server.bodies)} requests to 'tiny'" in output
    lengths = {len(prompt) for body in server.bodies for prompt in body["prompt"]}
    assert {1, 16, 17, 127, 128, 129, 299} <= lengths
    assert max(len(prompt) + body["max_tokens"] for body in server.bodies for prompt in body["prompt"]) == 300
    assert max(len(body["prompt"]) for body in server.bodies) == 50
    for key in ("logprobs", "prompt_logprobs"):
        assert {body[key] for body in server.bodies if key in body} == set(range(6))


def test_a_server_that_fails_or_refuses_ends_it(server, command):
    assert "401" in command("sweep", server.url, status=1)
    server.status = 500
    assert "failed with status 500" in command("sweep", server.url, "--api-key", "key", "--max-num-seqs", 2, status=1)
