"""The comparisons that each random graph goes through."""

import dataclasses
from unittest import mock

import numpy as np
from onnx_running import exported
from random_graphs import VALUES_OF_N, Subject
from rounding import assert_agrees, interpret, shaker, unrolled

from pullback import ir
from pullback.backends.cpu import machine
from pullback.backends.cpu.guard_pages import GuardPageBackend
from pullback.compiler import driver
from pullback.compiler.passes.halves import widen_arithmetic
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.simplify import simplify
from pullback.compiler.pipeline import optimize
from pullback.compiler.transforms.autodiff import sparse_gradients
from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ir.loops import all_nodes
from pullback.ir.stage import Options
from pullback.ir.types import is_float
from pullback.onnx.self_check import in_float64


def with_gradients(graph):
    """Also takes a cotangent for each output, and also returns the gradients that are not zero."""
    outputs, inputs = (list(map(ir.Tensor, side)) for side in (graph.outputs, graph.inputs))
    seeds = [ir.placeholder(f"dy{i}", y.shape, y.dtype) for i, y in enumerate(outputs)]
    grads = sparse_gradients(outputs, seeds, inputs)
    reached = [i for i, grad in enumerate(grads) if grad is not None]
    whole = ir.Graph(
        (*graph.inputs, *(x.node for x in seeds)),
        (*graph.outputs, *(grads[i].node for i in reached)),
    )
    return whole, reached


def occasions(subject, random):
    """Values of n with inputs: tame ones, and wild ones."""
    for n, is_wild in ((random.choice([5, 19, 2]), False), (random.choice(VALUES_OF_N), True)):
        yield n, subject.arrays(n, is_wild)


def check_optimised(subject, random):
    graph = subject.graph
    legal = widen_arithmetic(inline_calls(graph))
    simplified, optimised = simplify(legal), optimize(legal)
    for n, arrays in occasions(subject, random):
        assert_agrees(interpret(simplified, arrays, n), graph, arrays, n)
        if _convolves_finite_numbers(graph, arrays, n):
            assert_agrees(interpret(optimised, arrays, n), graph, arrays, n)


def _convolves_finite_numbers(graph, arrays, n):
    """Whether padding is multiplied or passed over is left open, and ∞·0 would tell."""
    flat = unrolled(graph, n)
    if not any(isinstance(x.op, p.Window | p.Unwindow) for x in flat.nodes):
        return True
    operands = tuple(x for y in flat.nodes if isinstance(y.op, p.Contract) for x in y.inputs)
    return all(np.isfinite(x).all() for x in interpret(ir.Graph(flat.inputs, operands), arrays, n))


def check_cpu(subject, random):
    """Between fences, for any small machine."""
    like = random.choice([machine.AVX512, machine.AVX2, machine.SSE, machine.NEON])
    shaped = dataclasses.replace(
        machine.this_machine(),
        vector_bytes=like.vector_bytes,
        registers=like.registers,
        # A tiny cache has small tensors cut into blocks and strips, as large ones are.
        cache_bytes=random.choice([1 << 20, 1 << 14, 1 << 10]),
    )
    _check_backend(subject, random, GuardPageBackend(shaped))


def check_wasm(subject, random):
    _check_backend(subject, random, driver.backend_for("cpu:wasm32"))


def check_gpu(subject, random):
    """On the simulator, which also looks for races and overruns."""
    _check_backend(subject, random, driver.backend_for("cuda-sim:check"))


def _check_backend(subject, random, backend):
    """In any layouts, with results written over inputs."""
    graph = subject.graph

    def layouts(nodes):
        orders = [range(x.type.rank) for x in nodes]
        return [random.sample(x, len(x)) if random.random() < 0.3 else x for x in orders]

    updates = {}
    for i, y in enumerate(graph.outputs):
        free = [j for j, x in enumerate(graph.inputs) if x.type == y.type]
        if (free := [j for j in free if j not in updates.values()]) and random.random() < 0.3:
            updates[i] = random.choice(free)
    steady = [j for j in range(len(graph.inputs)) if j not in updates.values()]
    with mock.patch.object(driver, "backend_for", return_value=backend):
        program = driver.compile_graph(
            graph,
            updates=updates,
            input_layouts=layouts(graph.inputs),
            output_layouts=layouts(graph.outputs),
            typical_sizes={"n": random.choice([32, 1, 5, 50_000])},
            options=Options("exact"),
            frozen=[j for j in steady if random.random() < 0.5],
        )
    optimised = optimize(widen_arithmetic(inline_calls(graph)))
    for n, arrays in occasions(subject, random):
        orders = program.stage.input_layouts
        own = [
            x.transpose(order).copy().transpose(np.argsort(order).tolist())
            for x, order in zip(arrays, orders, strict=True)
        ]
        program.executable.refresh()
        results = iter(program(*own))
        found = [
            own[updates[i]] if i in updates else next(results) for i in range(len(graph.outputs))
        ]
        assert_agrees(found, optimised, arrays, n)


def check_onnx(subject, random):
    graph = subject.graph
    file = exported(graph)
    for n, arrays in occasions(subject, random):
        # onnxruntime refuses to convolve where a dynamic axis turns out to leave nothing to do.
        windows = [x for x in all_nodes(graph) if isinstance(x.op, p.Window | p.Unwindow)]
        sides = (side for x in windows for side in (x, *x.inputs))
        is_idle = any(x.type.count != 0 == sizes.evaluate(x.type.count, {"n": n}) for x in sides)
        if not is_idle and _convolves_finite_numbers(graph, arrays, n):
            # Near their zeros, onnxruntime's float64 sine and cosine are only absolutely accurate.
            waves = p.Elementwise("sin"), p.Elementwise("cos")
            assert_agrees(list(file(*arrays).values()), graph, arrays, n, waves)


def check_gradients(subject, random):
    """Against central differences in float64. Returns whether those could tell."""
    # Widening inlines calls, whose own derivatives would then go untried.
    is_narrow = any(is_float(x.dtype) and x.dtype != "float64" for x in all_nodes(subject.graph))
    graph = in_float64(subject.graph) if is_narrow else subject.graph
    if any(getattr(x.op, "function", None) == "stop_gradient" for x in all_nodes(graph)):
        return False
    whole, reached = with_gradients(graph)
    n, count = random.choice([2, 5]), len(graph.inputs)
    arrays = Subject(whole, subject.seed).arrays(n, is_wild=False)
    directions = Subject(graph, subject.seed + 1).arrays(n, is_wild=False)
    results = interpret(whole, arrays, n)
    # An output that is not finite has no slope.
    counted = [np.isfinite(y) & (is_float(y.dtype)) for y in results[: len(graph.outputs)]]
    seeds = [np.asarray(x * mask) for x, mask in zip(arrays[count:], counted, strict=True)]
    grads = interpret(whole, [*arrays[:count], *seeds], n)[len(graph.outputs) :]

    def moved(distance):
        pairs = zip(arrays, directions, strict=False)
        return [np.asarray(x + distance * d) if is_float(x.dtype) else x for x, d in pairs]

    def terms(distance, *shake):
        triples = zip(interpret(graph, moved(distance), n, *shake), seeds, counted, strict=True)
        return np.concatenate([y[mask] * seed[mask] for y, seed, mask in triples], dtype=float)

    # From far enough away, stairs look like a slope.
    step, stairs = 1e-6, [p.Elementwise(name) for name in ("floor", "ceil", "round")]
    levels = ir.Graph(graph.inputs, tuple(x for x in unrolled(graph, n).nodes if x.op in stairs))
    sides = zip(*(interpret(levels, moved(d), n) for d in (-step, step)), strict=True)
    if not all(np.array_equal(low, high, equal_nan=True) for low, high in sides):
        return False

    with np.errstate(all="ignore"):
        found = sum(np.sum(g * directions[i]) for i, g in zip(reached, grads, strict=True))
        here = terms(0)
        ahead, behind = (terms(step) - here) / step, (here - terms(-step)) / step
        slopes = (ahead + behind) / 2
        tolerance = 1e-6 * abs(slopes).sum() + 1e-8 * abs(here).sum() + 1e-7
        # Where the two sides differ, there is a kink or a pole in between.
        doubt = abs(ahead - behind).sum()
    if not (np.isfinite(found) and doubt < 100 * tolerance < np.inf):
        return False
    if (error := abs(found - slopes.sum())) <= tolerance + doubt:
        return True
    # The step is lost in (x + 1e20) - 1e20, though neither the input nor the result is large.
    noise = abs(terms(0, shaker(np.random.default_rng(0))) - here).sum()
    assert not noise < error * step, f"{found} for {slopes.sum()}"
    return False


def differentiated(subject, random):
    """The subject with its backward pass, which is sometimes differentiated again."""
    for _ in range(random.choice([1, 1, 0, 1, 0, 2])):
        whole, reached = with_gradients(subject.graph)
        if reached and len(list(all_nodes(whole))) < 120:
            subject = Subject(whole, subject.seed)
    return subject
