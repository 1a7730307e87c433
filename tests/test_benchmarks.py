"""The benchmarks' shapes and machinery. Nothing here depends on a time."""

import os
import pickle
import re
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmarks import checkouts, tables, workloads
from benchmarks.contest import Workload
from benchmarks.embeddings import Bags
from benchmarks.inference import Inference
from benchmarks.isolation import Process
from benchmarks.operators import Operation
from benchmarks.steps import LanguageModel
from benchmarks.workloads import DRAWN_FAMILIES, FAMILIES, LISTED, SMALL, chosen


def drawn(name, count, seed):
    (members,) = chosen([name], count, seed).values()
    return [workload for workload in members if workload.group != workload.family]


def run_without_data(shape):
    """torch's side, on tensors that have only a shape."""
    if isinstance(shape, Bags):
        cores = [core.to("meta") for core in shape.layer(use_cache=False).tt_cores]
        return shape.in_plain_torch(cores, shape.indices().to("meta"))
    if isinstance(shape, Inference):
        return torch.from_numpy(next(iter(shape.feed().values())))
    with torch.device("meta"):
        if isinstance(shape, Operation):
            return shape.operators()[1](*shape.inputs())
        model, x, y = shape.parts()
        return model(x) if isinstance(shape, LanguageModel) else cross_entropy(model(x), y)


@pytest.mark.slow
@pytest.mark.parametrize("family", DRAWN_FAMILIES)
def test_drawn_shapes_are_valid_odd_and_of_about_the_listed_size(family):
    found = drawn(family, 10, seed=7)
    assert len({workload.name for workload in found}) == len({x.shape for x in found}) == 10
    for workload in found:
        listed = LISTED[workload.name.partition("~")[0]]
        assert 2 / 3 <= workload.shape.size / listed.size <= 3 / 2
        # A stride and a depth are part of the kind.
        lengths = re.sub(r"stride \d+|\d+ layers", "", str(workload.shape))
        assert all(int(length) % 2 for length in re.findall(r"\d+", lengths)), lengths
        assert run_without_data(workload.shape).numel()
        assert pickle.loads(pickle.dumps(workload)) == workload


def test_a_seed_and_a_name_decide_a_shape():
    everything = chosen(FAMILIES, 3, seed=7)
    assert everything["conv"][-3:] == drawn("conv", 3, seed=7) != drawn("conv", 3, seed=8)
    last = everything["conv"][-1]
    assert drawn(last.name.partition("~")[0], 1, seed=7) == [last]
    assert [x.name for x in everything["cold"]] == list(workloads.COLD)


def test_publishing_a_section_leaves_the_others(tmp_path, monkeypatch):
    before = tables.PAGE.read_text()
    monkeypatch.setattr(tables, "PAGE", tmp_path / "page.md")
    for family in FAMILIES:
        tables.PAGE.write_text(before)
        tables.publish(family, ["news"])
        head, _, tail = tables.PAGE.read_text().partition("\nnews\n\n")
        assert head.endswith(f"<!-- {family} -->") and tail.startswith(f"<!-- end of {family} -->")
        assert before.startswith(head) and before.endswith(tail)


def test_a_process_keeps_its_state_and_reports_its_end():
    with Process(GIVEN="1") as process:
        assert process.call(os.getenv, "GIVEN") == "1"
        assert process.call(os.getpid) == process.call(os.getpid) != os.getpid()
        with pytest.raises(ChildProcessError, match="status 1"):
            process.call(int, "one")


def test_an_environment_with_another_checkouts_pullback_is_refused(tmp_path):
    with pytest.raises(ValueError, match="there is no"):
        checkouts.python_of(tmp_path)
    (python := tmp_path / ".venv" / "bin" / "python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    with pytest.raises(ValueError, match="its checkout's pullback"):
        checkouts.python_of(tmp_path)


@pytest.mark.slow
def test_a_checkout_against_itself_has_the_same_results():
    comparison = checkouts.Comparison(sys.executable, seconds=0)
    *_, row = comparison.speed([Workload("grid.small", SMALL["grid.small"])])
    assert not comparison.failures
    assert row.startswith("| grid.small | 2×4×9×9 |") and row.endswith("| 0e+00 |")
