"""Resize: on each axis in turn, a weighted sum of the cells around each source coordinate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from pullback import ops
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import choose, rule
from pullback.ir import Size, Tensor, as_tensor, iota, types
from pullback.ir.errors import ArgumentError, ShapeError, UnsupportedError
from pullback.ir.types import FLOAT64, INT64

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


@dataclass(frozen=True)
class _Axis:
    old: Size
    new: Size
    scale: Fraction | None = None
    """None for new / old, which need not be a constant."""

    def sources(self, transformation: str, region: tuple[float, float]) -> Tensor:
        """For each new cell, its coordinate among the old ones."""
        at, old, new = (as_tensor(n, FLOAT64) for n in (iota(self.new), self.old, self.new))
        # The length before it is rounded down. Dividing last keeps exact ties exact.
        exact = new if self.scale is None else old * self.scale.numerator / self.scale.denominator
        centred = (at + 0.5) * old / exact - 0.5
        first, last = region
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + old / 2 * (1 - new / exact)
            case "pytorch_half_pixel":
                return ops.where(new > 1, centred, 0)
            case "align_corners":
                return ops.where(new > 1, at * (old - 1) / (new - 1), 0)
            case "asymmetric":
                return at * old / exact
            case "tf_crop_and_resize":
                along = ops.where(new > 1, at / (new - 1), 0.5)
                return (first + along * (last - first)) * (old - 1)
        raise UnsupportedError(f"with the coordinate_transformation_mode {transformation}")

    @property
    def shrinkage(self) -> float:
        return min(float(self.scale or int(self.new) / int(self.old)), 1)


@rule("Resize", since=11, known="roi scales sizes")
def _resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[Size] | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    site: Site,
) -> Tensor:
    listed = types.normalize_axes(axes, x.ndim)
    plans = _plans([x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    limits = roi if crops and roi else [0.0] * len(listed) + [1.0] * len(listed)
    regions = zip(limits, limits[len(listed) :], strict=False)
    is_outside, tabulate = as_tensor(False), site.shared.folder.tabulate
    for axis, plan, region in zip(listed, plans, regions, strict=True):
        if plan.new == plan.old and plan.scale in (1, None) and region == (0, 1):
            continue
        at = plan.sources(coordinate_transformation_mode, region)
        rows, rest = ops.moveaxis(x, axis, 0), [1] * (x.ndim - 1)
        if mode == "nearest":
            cells = choose("nearest_mode", nearest_mode, _ROUNDINGS)(at).astype(INT64)
            rows = ops.gather(rows, tabulate(ops.clip(cells, 0, plan.old - 1)))
        else:
            stretch = plan.shrinkage if antialias else 1
            cells, weights = _taps(at, mode, cubic_coeff_a, stretch)
            if exclude_outside:
                weights = ops.where((cells >= 0) & (cells < plan.old), weights, 0)
            shares = tabulate((weights / weights.sum(1, True)).astype(x.dtype))
            # A cell of −1 reads zero, where a weight of zero would let a NaN through.
            cells = ops.where(weights == 0, -1, ops.clip(cells, 0, plan.old - 1))
            taps = ops.gather(rows, tabulate(cells))
            rows = (taps * shares.reshape(shares.shape, rest)).sum(1)
        x = ops.moveaxis(rows, 0, axis)
        is_outside |= ((at < 0) | (at > plan.old - 1)).reshape(plan.new, rest[axis:])
    if mode != "nearest" and not x.type.is_float:
        raise UnsupportedError(f"of integers in the mode {mode}")
    return ops.where(is_outside, extrapolation_value, x).astype(x.dtype) if crops else x


@rule("Resize Upsample", known="scales")
def _upsample(
    x: Tensor, scales: list[float] | None = None, *, mode: str, site: Site, **first: float
) -> Tensor:
    """Before opset 11 the nearest cell is the one before, or in shrinking the one after."""
    scales = [1, 1, first["height_scale"], first["width_scale"]] if scales is None else scales
    if len(scales) != x.ndim:
        raise ShapeError(f"expected a scale for each axis of {x.type}, got {scales}")
    mode = choose("mode", mode, {"nearest": mode, "linear": mode, "bilinear": "linear"})
    newer = partial(_resize, mode=mode, coordinate_transformation_mode="asymmetric", site=site)
    for axis, scale in enumerate(scales):
        x = newer(x, scales=[scale], axes=[axis], nearest_mode="ceil" if scale < 1 else "floor")
    return x


def _plans(
    lengths: list[Size], scales: list[float] | None, sizes: list[Size] | None, policy: str
) -> list[_Axis]:
    if bool(scales) == bool(sizes):
        raise ArgumentError("expected either scales or sizes, got both or neither")
    if not sizes:
        ratios = zip(lengths, map(Fraction, scales or ()), strict=True)
        return [_Axis(n, n * scale.numerator // scale.denominator, scale) for n, scale in ratios]
    pairs = list(zip(lengths, sizes, strict=True))
    if policy == "stretch":
        return [_Axis(old, new) for old, new in pairs]
    pick = choose("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    scale = pick(Fraction(int(new), int(old)) for old, new in pairs)
    return [_Axis(n, math.floor(int(n) * scale + Fraction(1, 2)), scale) for n in lengths]


def _taps(at: Tensor, mode: str, a: float, stretch: float) -> tuple[Tensor, Tensor]:
    """The cells around each coordinate and their weights, under a filter `1 / stretch` as wide."""
    reach = math.ceil(choose("mode", mode, {"linear": 1, "cubic": 2}) / stretch)
    cells = ops.floor(at).astype(INT64)[:, None] + (iota(2 * reach) + 1 - reach)
    d = abs(cells - at[:, None]) * stretch
    if mode == "linear":
        return cells, ops.relu(1 - d)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return cells, ops.where(d <= 1, near, ops.where(d < 2, far, 0))
