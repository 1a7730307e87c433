"""A stage comes from the cache only if it is the same stage."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plans import CPU

from pullback import ops
from pullback.backends.cpu import profile
from pullback.compiler import driver
from pullback.compiler.fingerprint import fingerprint
from pullback.ir import Graph, named, placeholder
from pullback.ir.kernels import Target
from pullback.ir.stage import Options

N = named("n")
TABLE = np.arange(3000.0).reshape(1000, 3)

SCRIPT = """
import sys
import numpy as np
import pullback as pb
from pullback.compiler import driver

if sys.argv[1] == "warm":
    driver.pipeline.lower = None
f = pb.compile(lambda x: (x[1:] * x.sum(0) + np.arange(3.0)).sum(0), dynamic_axes={"x": {0: "n"}})
for n in (5, 100_000):
    assert (f(np.ones((n, 3))) == (n - 1) * (n + np.arange(3))).all()
"""


def graph_of(function, label="x", shape=(N, 3), dtype="float64"):
    x, y = placeholder(label, shape, dtype), placeholder("y", shape, dtype)
    return Graph((x.node, y.node), tuple(result.node for result in function(x, y)))


def difference(x, y):
    return [x - y + ops.gather(TABLE, np.array([500]))]


def test_whatever_changes_the_code_changes_it():
    def of(graph, target=CPU, **options):
        return fingerprint(driver.compile_graph(graph, "reference", **options).stage, target)

    other_table = np.where(TABLE == 1500, 0, TABLE)
    found = [
        of(graph_of(difference)),
        of(graph_of(difference), Target(short_row=1)),
        of(graph_of(lambda x, y: difference(y, x))),
        of(graph_of(lambda x, y: difference(x, x))),
        of(graph_of(lambda x, y: [x - y + ops.gather(other_table, np.array([500]))])),
        of(graph_of(lambda x, y: [x, y])),
        of(graph_of(lambda x, y: [y, x])),
        of(graph_of(lambda x, y: [x, y], dtype="float32")),
        of(graph_of(lambda x, y: [x * 0.0])),
        of(graph_of(lambda x, y: [x * -0.0])),
        of(graph_of(lambda x, y: [ops.flip(x, 0)])),
        of(graph_of(lambda x, y: [ops.flip(x, 1)])),
        of(graph_of(difference, shape=(4, 3))),
        of(graph_of(difference), input_layouts=[(1, 0)]),
        of(graph_of(difference), output_layouts=[(1, 0)]),
        of(graph_of(difference), updates={0: 0}),
        of(graph_of(difference), updates={0: 1}),
        of(graph_of(difference), typical_sizes={"n": 5000}),
        of(graph_of(difference), options=Options("exact")),
    ]
    assert len(set(found)) == len(found)
    assert of(graph_of(difference, label="another")) == found[0]


def test_a_stage_from_the_cache_is_planned_only_for_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    first, x = driver.compile_graph(graph_of(difference)), np.ones((7, 3))
    with mock.patch.object(driver.pipeline, "lower", side_effect=pytest.fail):
        again = driver.compile_graph(graph_of(difference, label="renamed"))
        assert_allclose(again(x, 3 * x)[0], x - 3 * x + TABLE[500])
    assert again.explain() == first.explain().replace("%x", "%renamed").replace("x#", "renamed#")
    with profile() as kernels:
        again(x, x)
    assert "renamed" in kernels.table()


@pytest.mark.slow
def test_another_process_plans_nothing(tmp_path):
    for seed, state in enumerate(("cold", "warm")):
        environment = os.environ | {
            "PULLBACK_CACHE_DIR": str(tmp_path),
            "PYTHONHASHSEED": str(seed),
        }
        subprocess.run([sys.executable, "-c", SCRIPT, state], env=environment, check=True)
