"""Write docs/ops.md from the signatures and docstrings of `pullback.ops`."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from pullback import ops

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"

# Each heading, and the modules that define its operators.
SUBJECTS = {
    "Creating and rearranging": ("tensor", "movement"),
    "Pointwise": ("pointwise",),
    "Special functions": ("special",),
    "Reductions": ("reduction",),
    "Loops, running sums and sorting": ("scan", "running", "sorting"),
    "Indexing and checks": ("indexing",),
    "Products": ("product", "attention", "grouped"),
    "Linear algebra": ("linalg",),
    "Windows and convolutions": ("sliding", "convolution"),
    "Pooling": ("pooling",),
    "Sampling": ("sampling", "interpolation", "deformable", "regions"),
    "Normalisation": ("normalization",),
    "Losses": ("loss", "ctc"),
    "Random numbers": ("random", "distributions"),
    "Optimizers": ("optimizers",),
}
# These are defined beside code that needs them.
MODULES = {"matmul": "product", "log_sigmoid": "pointwise"}
NOTES = {
    "Pointwise": "They broadcast, and promote their operands to one dtype.",
    "Reductions": "Where `axis` may be None, it is one axis, several, or None for all.",
    "Pooling": "Over the last `len(size)` axes, with torch's semantics.",
    "Losses": 'With torch\'s semantics. `reduction` is "mean", "sum" or "none".',
    "Random numbers": "A key is an integer scalar. It gives the same numbers every time and on "
    "every backend,\nso derive a key for each use.",
    "Optimizers": "A hyperparameter may be a scalar tensor, whose value the graph does not fix.",
}

INTRODUCTION = """\
# `pb.ops`

These take the traced tensors of a function that [`pb.op` or `pb.compile`](operators.md) compiles.
Arrays and numbers may stand in for tensors, and become constants. Each operator is a composition of
[primitives](ir.md#primitives), from which its gradients are derived.

`make ops-reference` writes this page from the docstrings. `help()` also gives the types."""


def page() -> str:
    subject_of = {module: subject for subject, modules in SUBJECTS.items() for module in modules}
    rows = defaultdict(list)
    for name in sorted(ops.__all__):
        operator = getattr(ops, name)
        module = MODULES.get(name, operator.__module__.rpartition(".")[2])
        rows[subject_of[module]].append(_row(name, operator))
    paragraphs = [INTRODUCTION]
    for subject in SUBJECTS:
        table = "\n".join(["| Operator | Meaning |", "|---|---|", *rows[subject]])
        paragraphs += [f"## {subject}", NOTES.get(subject), table]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _row(name: str, operator: Callable[..., object]) -> str:
    if operator.__name__ != name:
        return f"| `{name}` | Another name for `{operator.__name__}` |"
    meaning = " ".join(operator.__doc__.split()).removesuffix(".").replace("|", r"\|")
    return f"| `{name}{_parameters(operator)}` | {meaning} |"


class _Source(str):
    """A default, as it is written in the source."""

    __repr__ = str.__str__


def _parameters(operator: Callable[..., object]) -> inspect.Signature:
    """Without types."""
    parameters = []
    for parameter in inspect.signature(operator).parameters.values():
        default = parameter.default
        if default is not parameter.empty:
            default = _Source(getattr(default, "__name__", repr(default).replace("'", '"')))
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return inspect.Signature(parameters)


if __name__ == "__main__":
    PAGE.write_text(page())
