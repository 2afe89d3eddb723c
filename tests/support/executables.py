"""One bucket of an XLA target, through the build's own jobs but in this process."""

from nojit_aot.backends.xla import jobs


def compile_variant(spec, variant, lower_only):
    """The exported module, and the executable that is compiled from it."""
    export = jobs.trace(spec.only(variant)).content
    if lower_only and spec.target.platform == "tpu":
        return export, None
    return export, jobs.compile(export, spec.signature, spec.target).content
