"""Matrix products and einsum."""

from __future__ import annotations

from string import ascii_letters

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import aligned, resized, shaped, simplest
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.ir import Size, Tensor


@rule("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    a, b = aligned(a, b, skip=2)
    inner = max(b.ndim - 2, 0)
    depth = simplest([a.shape[-1], b.shape[inner]])
    return resized(a, -1, depth) @ resized(b, inner, depth)


@rule("Det")
def _det(x: Tensor) -> Tensor:
    return ops.det(x)


@rule("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Tensor:
    a = ops.moveaxis(a, -1, -2) if transA and a.ndim > 1 else a
    y = _scaled(_matmul(a, b.T if transB else b), alpha)
    # As in BLAS, a beta of zero ignores c, even if it holds NaN.
    if c is not None and beta:
        y = ops.add(*aligned(y, _scaled(c, beta)))
    return y.astype(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else (x if x.type.is_float else x.astype("float64")) * factor


@rule("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    terms, result = _spelled_out(equation.replace(" ", ""), [x.ndim for x in operands])
    found: dict[str, list[Size]] = {}
    for term, x in zip(terms, operands, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            found.setdefault(label, []).append(size)
    extents = {label: simplest([n for n in own if n != 1] or [1]) for label, own in found.items()}
    factors = []
    for term, x in zip(terms, operands, strict=True):
        pairs = zip(term, x.shape, strict=True)
        x = shaped(x, [1 if size == 1 else extents[label] for label, size in pairs])
        factors.append(_diagonal(x.broadcast_to(extents[label] for label in term), term))
    tensors, labels = zip(*factors, strict=True)
    return ops.einsum(f"{','.join(labels)}->{result}", *tensors)


def _spelled_out(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The terms and the result, with letters for each ellipsis."""
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(counts)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    pairs = zip(terms, counts, strict=True)
    spelled = [term.replace("...", spare[len(spare) - count :]) for term, count in pairs]
    return spelled, result.replace("...", spare)


def _diagonal(x: Tensor, labels: str) -> tuple[Tensor, str]:
    """One axis for each distinct label."""
    distinct = "".join(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    index = ops.as_tensor(0)
    for label, size in zip(labels, x.shape, strict=True):
        index = index * size + ops.arange(size).reshape(size, [1] * distinct[::-1].index(label))
    return ops.gather(x.reshape(x.size), index), distinct
