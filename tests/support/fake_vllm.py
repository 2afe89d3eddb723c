"""A stand-in for `vllm serve`, over the fake GPU. It launches a Triton kernel on each request's tokens."""

import argparse
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from support import recorded_kernels as kernels
from support.fake_gpu import on_gpu
from support.fake_triton import install_for_process


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, {"data": [{"id": "tiny", "max_model_len": 20}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            kernels.scale(on_gpu, sum(map(len, body["prompt"])), block=int(os.environ.get("BLOCK", 512)))
        except Exception as error:
            return self._answer(500, {"error": repr(error)})
        return self._answer(200, {})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Server(HTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--port", "--max-num-seqs"):
        parser.add_argument(name)
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--compilation-config", type=json.loads)
    options = parser.parse_args()
    install_for_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    Server((options.host, int(options.port)), Handler).serve_forever()
