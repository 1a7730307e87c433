"""The memory behind a step's loss scale. It lies in the optimizer, so that checkpoints hold it."""

from __future__ import annotations

from typing import Any

import torch

from pullback.compiler.frontends.torch.optimizer.roots import groups_of
from pullback.compiler.training.scaling import FIRST_SCALE, require_scale

KEYS = "loss_scale", "loss_scale_growth_tracker"
"""Of the first parameter group, which every optimizer saves and loads as it is."""


class LossScale:
    """All steps with one optimizer share it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._latest: list[Any] = [FIRST_SCALE, 0]
        """These serve again once a checkpoint without a scale has been loaded."""

    @property
    def value(self) -> float | None:
        latest = self._latest[0]
        found = self._group.get(KEYS[0], latest if torch.is_tensor(latest) else None)
        return None if found is None else float(found)

    def set(self, value: float) -> None:
        self._group.update(zip(KEYS, (require_scale(value), 0), strict=True))

    def tensors(self, device: torch.device) -> list[torch.Tensor]:
        """The scale and its growth tracker, as a step reads and writes them."""
        group = self._group
        for i, (key, dtype) in enumerate(zip(KEYS, (torch.float32, torch.int32), strict=True)):
            x = group.get(key, self._latest[i])
            if not (type(x) is torch.Tensor and x.device == device and x.dtype == dtype):
                with torch.inference_mode(False):
                    x = torch.as_tensor(x, dtype=dtype, device=device).reshape(()).clone()
            group[key] = self._latest[i] = x
        return list(self._latest)

    @property
    def _group(self) -> dict[str, Any]:
        return groups_of(self._optimizer)[0]
