"""Drive a vLLM server through its token counts, batch sizes and sampling options, so that a recording sees them all."""

import itertools
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from nojit import Error

# Every vocabulary has these, and they are seldom special tokens.
_TOKEN_IDS = range(100, 250)
# Enough decode steps for all of a batch's prompts to be in flight together.
_NEW_TOKENS = 6
_REQUEST_TIMEOUT_S = 1800

_SAMPLERS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 0.7, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1},
    {"temperature": 0.7, "min_p": 0.1},
]
_PROCESSORS: list[dict[str, Any]] = [
    {},
    {"logprobs": 3},
    {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1},
    {"logit_bias": {"100": 1.0}},
    {"allowed_token_ids": [*_TOKEN_IDS]},
    {"min_tokens": 2, "stop_token_ids": [100], "ignore_eos": False},
    {"bad_words": ["a"]},
]
_RARE_OPTIONS: list[dict[str, Any]] = [
    {"n": 2},
    {"logprobs": 1, "logprob_token_ids": [100]},
    {"structured_outputs": {"regex": "[a-z]+"}, "ignore_eos": False},
]


class Completion(NamedTuple):
    """One request, which holds a batch of prompts."""

    lengths: list[int]
    options: dict[str, Any]


class Server:
    """A vLLM server's OpenAI-compatible interface at `url`."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._chance = random.Random(0)
        self.model, self.max_length = "", 0

    def wait(self, seconds: float) -> None:
        """Wait until it answers, and learn its model and that model's longest sequence."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                (model, *_) = self._send("models", None)["data"]
                self.model, self.max_length = model["id"], int(model["max_model_len"])
                return
            except urllib.error.HTTPError as error:
                raise Error(f"the server refused to list its models: {error}") from None
            except (KeyError, TypeError, ValueError):
                raise Error("expected a vLLM server, whose /v1/models gives `max_model_len`") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise Error(f"no server answered within {seconds:g} s: {error}") from None
                time.sleep(0.1)

    def complete(self, completion: Completion) -> str | None:
        """Send a request with random prompts. Return the server's reason if it refuses the request's options."""
        prompts = [self._chance.choices(_TOKEN_IDS, k=length) for length in completion.lengths]
        room = self.max_length - max(completion.lengths)
        body = {"model": self.model, "prompt": prompts, "max_tokens": min(_NEW_TOKENS, room), "ignore_eos": True}
        try:
            self._send("completions", body | completion.options)
        except urllib.error.HTTPError as error:
            reason = " ".join(error.read(300).decode(errors="replace").split())
            if error.code in (400, 422):
                return reason
            raise Error(f"the server failed with status {error.code} on {completion.options}: {reason}") from None
        except OSError as error:
            raise Error(f"the server stopped answering: {error}") from None
        return None

    def _send(self, path: str, body: dict[str, Any] | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/v1/{path}", data, self._headers)
        with urllib.request.urlopen(request, timeout=_REQUEST_TIMEOUT_S) as response:
            return json.load(response)


def sizes_up_to(limit: int) -> list[int]:
    """Return every size up to 17, and then four steps for each doubling, each with its neighbours."""
    steps = (base + quarter * base // 4 for base in (1 << bit for bit in range(4, 32)) for quarter in range(4))
    near = (step + offset for step in steps for offset in (-1, 0, 1))
    return sorted({size for size in (*range(1, 18), *near, limit - 1, limit) if 0 < size <= limit})


def rounds(max_length: int, max_seqs: int, max_logprobs: int) -> Iterator[list[Completion]]:
    """Yield the requests of the sweep. Those of one round are sent at the same time."""
    longest, greedy = max_length - 1, _SAMPLERS[0]
    for length in sizes_up_to(longest):
        yield [Completion([length], greedy)]
    for seqs in sizes_up_to(max_seqs):
        for options in (greedy, _SAMPLERS[5] | {"logprobs": 1}):
            yield [Completion([1 + at % min(7, longest) for at in range(seqs)], options)]
    # Prefills beside decodes. The decodes' number decides where a prefill's rows start, and so their alignment.
    for decodes, length in itertools.product((1, 3, 16), (2, 16, 33, 300, 3000)):
        running = Completion([1] * min(decodes, max_seqs), greedy | {"max_tokens": min(48, longest)})
        yield [running, Completion([min(length, longest)], greedy), Completion([min(length, longest)] * 2, greedy)]
    for sampler, processor, seqs in itertools.product(_SAMPLERS, _PROCESSORS, (1, 3, 16)):
        yield [Completion([min(5, longest)] * min(seqs, max_seqs), sampler | processor)]
    yield [Completion([min(5, longest)], sampler) for sampler in _SAMPLERS]
    for count, key, seqs in itertools.product(range(max_logprobs + 1), ("logprobs", "prompt_logprobs"), (1, 3)):
        yield [Completion([min(17, longest)] * min(seqs, max_seqs), _SAMPLERS[seqs] | {key: count})]
    for options, seqs in itertools.product(_RARE_OPTIONS, (1, 3, 16)):
        yield [Completion([min(5, longest)] * min(seqs, max_seqs), _SAMPLERS[1] | options)]


def sweep(server: Server, max_seqs: int, max_logprobs: int) -> tuple[int, list[str]]:
    """Send the whole sweep. Return the number of requests, and the distinct reasons for those that were refused."""
    refusals: list[str | None] = []
    with ThreadPoolExecutor(len(_SAMPLERS)) as threads:
        for completions in rounds(server.max_length, max_seqs, max_logprobs):
            refusals += threads.map(server.complete, completions)
    return len(refusals), [*dict.fromkeys(filter(None, refusals))]
