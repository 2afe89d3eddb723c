from . import faults


def scale(xla, params, *, x):
    faults.strike(params, xla.bucket)
    return (x * params.factor,)
