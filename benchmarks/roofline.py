"""The least time that this machine could take: arithmetic at its peak, memory at its bandwidth."""

from __future__ import annotations

import ctypes
import functools
import math
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torchvision  # noqa: F401 (registers deform_conv2d)
from torch.utils.flop_counter import FlopCounterMode

# Enough independent sums to hide the latency of two or four multiply-add units.
_CHAINS, _TRIPS = 12, 20_000_000
_SPIN = """
typedef float vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
const int lanes = sizeof(vector) / sizeof(float);
float spin(float a, float b) {
    vector x[CHAINS], total = {0};
    for (int k = 0; k < CHAINS; k++) x[k] = total + (float)k;
    for (long i = 0; i < TRIPS; i++)
        _Pragma("GCC unroll 16") for (int k = 0; k < CHAINS; k++) x[k] = x[k] * a + b;
    for (int k = 0; k < CHAINS; k++) total += x[k];
    float sum = 0;
    for (int lane = 0; lane < lanes; lane++) sum += total[lane];
    return sum;
}
"""


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    @functools.cache
    def measured(cls) -> Roofline:
        x = torch.zeros(1 << 27)
        return cls(_peak(), 2 * x.nbytes / _best_seconds(lambda: x.add_(1)))

    def share(self, flops: int, traffic: int, seconds: float) -> str:
        least = {"FLOP/s": flops / self.flops_per_second, "GB/s": traffic / self.bytes_per_second}
        limit = max(least, key=least.__getitem__)
        return f"{least[limit] / seconds:.0%} of {limit}"

    def __str__(self) -> str:
        return (
            f"{self.flops_per_second / 1e9:.0f} GFLOP/s and {self.bytes_per_second / 1e9:.0f} GB/s"
        )


def _peak() -> float:
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        sizes = f"-DCHAINS={_CHAINS}", f"-DTRIPS={_TRIPS}"
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", *sizes
        command = ["cc", *flags, "-xc", "-", "-o", f"{folder}/spin.so"]
        subprocess.run(command, input=_SPIN, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/spin.so")
    spin, lanes = library.spin, ctypes.c_int.in_dll(library, "lanes").value
    spin.argtypes = [ctypes.c_float] * 2
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda: list(pool.map(spin, [0.5] * threads, [1.0] * threads)))
    return threads * 2 * _CHAINS * _TRIPS * lanes / seconds


def _best_seconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=15))


def count_flops(run: Callable[[], object]) -> int:
    """In the products of eager torch, as if each were computed directly."""
    aten, vision = torch.ops.aten, torch.ops.torchvision
    # torch's own formulas lack these, or ignore a convolution's groups. They get shapes.
    formulas = {
        aten.convolution_backward: lambda dy, x, w, *rest, **_: sum(rest[-1][:2]) * _conv(dy, w),
        vision.deform_conv2d: lambda x, w, *_, out_shape: _conv(out_shape, w),
        vision._deform_conv2d_backward: lambda dy, x, w, *_, **__: 2 * _conv(dy, w),
        aten._scaled_dot_product_flash_attention_for_cpu: _attention(2),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention(4),
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        run()
    return counter.get_total_flops()


def _conv(result: Sequence[int], weight: Sequence[int]) -> int:
    return 2 * math.prod(result) * math.prod(weight[1:])


def _attention(products: int) -> Callable[..., int]:
    def formula(query: Sequence[int], *others: Any, **_: Any) -> int:
        return products * 2 * math.prod(query) * others[1][-2]

    return formula
