"""Watching what gets compiled, and what torch computes."""

import contextlib
from unittest import mock

import torch

from pullback.compiler import driver


@contextlib.contextmanager
def compilations():
    """A list that receives each program that is compiled within the block."""
    programs = []
    compile_graph = driver.compile_graph

    def recording(*args, **kwargs):
        programs.append(compile_graph(*args, **kwargs))
        return programs[-1]

    with mock.patch.object(driver, "compile_graph", recording):
        yield programs


def torch_operators(action):
    """The names of the operators that torch runs during `action`."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    return {event.name for event in profile.events() if event.name.startswith("aten::")}
