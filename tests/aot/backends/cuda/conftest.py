import pytest

from nojit_aot import Array, Op, Scalar, Signature, spec
from nojit_aot.authoring.targets import parse_target
from nojit_aot.backends.cuda.trace import trace

SIGNATURE = Signature(
    arrays=(
        Array("x", "bfloat16", ("rows", "width")),
        Array("strided", "float32", ("rows", "heads", 64), strided=(0,)),
        Array("fixed", "int32", (4, 6)),
    ),
    results=(Array("out", "float32", ("rows",)),),
    scalars=(Scalar("scale", "float32"), Scalar("count", "int32", -1, 0, 10)),
    multiples={"width": 32},
)


@pytest.fixture
def run_traced(monkeypatch):
    """Traces a function of some of the arguments of `SIGNATURE`, with up to 64 rows. Returns its result and trace."""

    def run(function, signature=SIGNATURE, rows=64, target="cuda:sm90", tuning=None):
        results, wanted = [], function.__code__.co_varnames[: function.__code__.co_argcount]

        def host(gpu, params, **arguments):
            results.append(function(*map((arguments | {"gpu": gpu}).get, wanted)))

        op = Op(axes=("rows",), signature=lambda params: signature, cuda=host)
        monkeypatch.setattr(spec, "known_op", lambda name: op)
        sizes = {"rows": (rows,)}, {}, {}, 1, {(rows,): tuning or {}}
        traced = trace(
            spec.OpSpec("m/op", parse_target(target), f"{function.__module__}:OP", {}, *sizes), {"rows": rows}
        )
        return results[0], traced

    return run
