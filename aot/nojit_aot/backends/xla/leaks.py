"""Find out whether padding changes an op's results, by also running its function at the caller's own sizes."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nojit.binding import bind
from nojit.format.expr import names_in
from nojit.format.signature import Array
from nojit_aot.authoring.comparison import TOLERANCES, first_wrong, identical
from nojit_aot.authoring.defaults import complete_example
from nojit_aot.backends import Runner
from nojit_aot.backends.xla.jit import Jit
from nojit_aot.backends.xla.rounding import lasting_differences
from nojit_aot.errors import BuildError

Arguments = Mapping[str, Any]


class LeakCheck:
    """Checks the bucket that `jit` runs, on examples from `rng`. If there is an `artifact`, it makes the calls."""

    def __init__(self, jit: Jit, rng: np.random.Generator, artifact: Runner | None = None) -> None:
        self._spec, self._variant, self._rng = jit.spec, jit.variant, rng
        self._padded, self._run = jit, artifact or jit.run
        self._new_jit = functools.partial(Jit, jit.spec, devices=jit.devices, quick=jit.quick)
        self._jits = {tuple(jit.variant.bucket.values()): jit}

    def find(self, sizes: Mapping[str, int]) -> str | None:
        """Describe a leak in random calls of these `sizes`, or return None."""
        for arguments in self._examples(sizes):
            if self._matches_reference(arguments):
                continue
            values = bind(self._spec.signature, arguments)
            exact = self._jit({axis: values[axis] for axis in self._variant.bucket})
            if exact.failure:
                return self._find_between_buckets()
            if leak := self._compare(self._run, self._padded, exact, arguments):
                # A Pallas grid may cover only whole blocks, and then gives garbage at other sizes, with no error.
                return self._find_between_buckets() if "pallas_call" in str(exact.traced.jaxpr) else leak
        return None

    def _find_between_buckets(self) -> str | None:
        """Check a function that needs whole blocks: pad calls that fill one bucket to a larger one."""
        bucket, bounds = self._variant.bucket, self._spec.buckets
        doubled = {axis: 2 * size for axis, size in bucket.items()}
        first, last = ({axis: bounds[axis][at] for axis in bucket} for at in (0, -1))
        for smaller, larger in (bucket, doubled), (first, bucket), (bucket, last):
            exact, padded = self._jit(smaller), self._jit(larger)
            if smaller != larger and not (exact.failure or padded.failure):
                examples = self._examples(smaller | self._variant.static)
                return next(filter(None, (self._compare(padded.run, padded, exact, each) for each in examples)), None)
        raise BuildError(
            "padding cannot be checked, since the function runs only at its bucket's size "
            f"({self._jit(doubled).failure}); give the op a `reference`"
        )

    def _jit(self, bucket: dict[str, int]) -> Jit:
        jit = self._new_jit(dataclasses.replace(self._variant, bucket=bucket))
        return self._jits.setdefault(tuple(bucket.values()), jit)

    def _examples(self, sizes: Mapping[str, int]) -> Iterator[Arguments]:
        """Zero padding shows in a maximum only if all values are negative, and in a minimum if all are positive."""
        signature = self._spec.signature
        for sign in (0, -1, 1):
            given = self._spec.op.example(self._spec.params, sizes, self._rng)
            yield (arguments := complete_example(signature, given, sizes, self._rng, sign))
            if all(array.name in given for array in signature.inputs):
                return
            # Unit normal weights saturate a softmax and overflow float16, and either hides a leak.
            if not sign and (weights := [each for each in signature.inputs if self._is_weight(each, given)]):
                yield arguments | {each.name: _scaled_down(arguments[each.name]) for each in weights}

    def _is_weight(self, array: Array, given: Arguments) -> bool:
        """Tell whether `array` is a float matrix that is never padded, and that the example `given` leaves out."""
        is_padded = any(names_in(size) & self._variant.bucket.keys() for size in array.shape)
        return array.name not in given and array.dtype in TOLERANCES and len(array.shape) > 1 and not is_padded

    def _matches_reference(self, arguments: Arguments) -> bool:
        """A reference also runs at the caller's sizes, and needs no compile. If it is broken, verify reports that."""
        op, params = self._spec.op, self._spec.params
        with contextlib.suppress(Exception):
            if op.reference:
                return not op.inaccuracies(params, self._run(arguments), op.run_reference(params, arguments))
        return False

    def _compare(self, run: Runner, padded: Jit, exact: Jit, arguments: Arguments) -> str | None:
        """Describe how `run`, which pads as `padded` does, differs from `exact` by more than rounding."""
        for at, each in enumerate(lasting_differences(run, exact.run, arguments, self._rng)):
            wrong = each.wrong
            # A deep network can blow up a leak and rounding alike. Only a leak depends on the values in the padding.
            if each.unrelated and not identical(padded.run(arguments)[at], padded.run(arguments, 1)[at]).all():
                wrong = ~identical(each.found, each.expected)
            if problem := first_wrong(wrong, each.found, each.expected):
                return (
                    f"padding changes {self._spec.signature.results[at].name}: in a call of {exact.variant.bucket}, "
                    f"{problem}; declare unpadded={self._spec.op.axes} and mask with the sizes that the function then "
                    "gets, or give the array a `pad` that has no effect"
                )
        return None


def _scaled_down(weights: NDArray[Any]) -> NDArray[Any]:
    """Scale unit normal `weights` as a network's initializer does, so that a product is no larger than its input."""
    return np.asarray(weights * np.float32(max(*weights.shape, 1) ** -0.5)).astype(weights.dtype)
