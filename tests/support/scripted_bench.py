"""A bench with no GPU. A JSON file tells it how each program behaves, and it notes there what it was asked."""

import json
import os
import threading
from pathlib import Path

from nojit.format.expr import evaluate


def traits(program):
    """The knobs of `knobbed`, as its plan shows them."""
    (launch,) = program.entry.plans[0].launches
    return f"warps={launch.kernel.threads // 32} block={4800 // evaluate(launch.grid[0], {'rows': 4800})}"


class Bench:
    def set_steps(self, steps):
        self._path = Path(os.environ["BENCH_SCRIPT"])
        self._script = json.loads(self._path.read_text())

    def start(self):
        return "Scripted GPU"

    def prepare(self, spec, bucket):
        return ("small",), (f"{min(bucket['rows'], 64)} rows",)

    def check(self, spec, bucket, program):
        return "out differs" if self._act("check", bucket, program) == "wrong" else None

    def time(self, spec, bucket, programs, rounds):
        times = [
            self._act(f"time {rounds}", bucket, program) or self._act("us", bucket, program) for program in programs
        ]
        return [[[time or 100.0] * rounds] for time in times]

    def _act(self, stage, bucket, program):
        line = f"{stage} rows={bucket['rows']} {traits(program)}"
        with self._path.with_suffix(".log").open("a") as log:
            print(line, file=log)
        action = next((action for words, action in self._script.items() if {*words.split()} <= {*line.split()}), None)
        if action == "crash":
            os._exit(1)
        if action == "fault":
            raise RuntimeError("an illegal memory access")
        if action == "hang":
            threading.Event().wait()
        return action
