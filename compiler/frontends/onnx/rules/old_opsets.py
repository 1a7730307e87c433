"""Operators whose meaning or arguments were others before opset 11, in terms of that opset.

onnx's version converter is not used: what it makes of Upsample depends on its release, and it
passes over functions. Where the old specifications are vague, onnxruntime decides.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pullback import ops
from pullback.compiler.frontends.onnx.rules.table import choose, old_rule, rule_for
from pullback.ir import Size, Tensor, as_tensor, sizes, types
from pullback.ir.errors import ShapeError, UnsupportedError

if TYPE_CHECKING:
    from pullback.compiler.frontends.onnx.translate import Site


def _newer(operator: str, *inputs: Any, **attributes: Any) -> Any:
    found = rule_for(operator, 11)
    assert found is not None
    return found.function(*inputs, **attributes)


def _from_axis(x: Tensor, axis: int, like: Tensor) -> Tensor:
    """x, whose first axis then meets that axis of `like` in a broadcast."""
    later = like.ndim - types.normalize_axis(axis, like.ndim) - x.ndim
    if later < 0:
        raise ShapeError(f"expected {x.type} to fit into {like.type} from axis {axis}")
    return x.reshape(x.shape, [1] * later)


@old_rule("Add And Div Equal Greater Less Mul Or Pow Sub Xor", before=7)
def _binary(a: Tensor, b: Tensor, *, broadcast: int, axis: int | None = None, site: Site) -> Any:
    if broadcast and axis is not None and b.size != 1:
        b = _from_axis(b, axis, a)
    return _newer(site.operator, a, b)


@old_rule("PRelu", before=7)
def _prelu(x: Tensor, slope: Tensor) -> Any:
    """A vector of slopes is for the channels."""
    return _newer("PRelu", x, _from_axis(slope, 1, x) if slope.ndim == 1 < x.ndim else slope)


@old_rule("Gemm", before=7)
def _gemm(a: Tensor, b: Tensor, c: Tensor, *, broadcast: int, **attributes: Any) -> Any:
    return _newer("Gemm", a, b, c, **attributes)


@old_rule("BatchNormalization", before=9, settings="mean variance")
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    spatial: int,
    is_test: int = 1,
    **attributes: Any,
) -> Any:
    """A node that trains has further outputs, which are refused. So `is_test` adds nothing."""
    others = [scale, bias, mean, variance]
    if spatial:
        return _newer("BatchNormalization", x, *others, **attributes)
    rows = x.reshape(x.shape[0], sizes.product(x.shape[1:]))
    (y,) = _newer("BatchNormalization", rows, *(v.reshape(v.size) for v in others), **attributes)
    return y.reshape(x.shape)


@old_rule("Dropout", before=10)
def _dropout(x: Tensor, *, ratio: float, is_test: int = 1, site: Site) -> list[Tensor]:
    y, mask = _newer("Dropout", x, ratio, not is_test, site=site)
    return [y, mask.astype(x.dtype)]


@old_rule("Clip", before=11)
def _clip(x: Tensor, *, min: float | None = None, max: float | None = None) -> Tensor:
    return ops.clip(x, min, max)


@old_rule("Pad", before=11)
def _pad(x: Tensor, *, pads: list[Size], value: float, mode: str) -> Any:
    return _newer("Pad", x, pads, as_tensor(value, x.dtype), mode=mode)


@old_rule("Concat", before=4)
def _concat(*pieces: Tensor, axis: int = 1) -> Any:
    return _newer("Concat", *pieces, axis=axis)


@old_rule("TopK", before=11, known="k")
def _top_k(x: Tensor, k: int | list[Size], *, axis: int) -> Any:
    return _newer("TopK", x, k if isinstance(k, list) else [k], axis=axis, largest=1, sorted=1)


@old_rule("Resize Upsample", before=11, known="scales")
def _resize(x: Tensor, scales: list[float], *, mode: str, site: Site) -> Tensor:
    """Coordinates are asymmetric. The nearest cell is the one before, or in shrinking after."""
    if len(scales) != x.ndim:
        raise ShapeError(f"expected a scale for each axis of {x.type}, got {scales}")
    for axis, scale in enumerate(scales):
        x = _newer(
            "Resize",
            x,
            scales=[scale],
            axes=[axis],
            mode=choose("mode", mode, {"nearest": mode, "linear": mode, "bilinear": "linear"}),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="ceil" if scale < 1 else "floor",
            cubic_coeff_a=0,
            exclude_outside=0,
            extrapolation_value=0,
            site=site,
        )
    return x


@old_rule("Upsample", before=7)
def _upsample(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str, site: Site
) -> Tensor:
    return _resize(x, [1, 1, height_scale, width_scale], mode=mode, site=site)


@old_rule("Pad", before=2)
@old_rule("Tile", before=6)
@old_rule("Scan", before=9)
def _refused(*inputs: Tensor | None, site: Site, **attributes: Any) -> Tensor:
    raise UnsupportedError(f"of opset {site.opset}")
