"""Random graphs over all primitives, with their inputs. All choices come from one `Random`."""

import math
import operator
import string
from dataclasses import dataclass

import numpy as np

from pullback import ir, ops
from pullback.ir import primitives as p
from pullback.ir import sizes, types
from pullback.ir.primitives.movement import put
from pullback.ir.primitives.sliding import windowed_shape
from pullback.ir.types import is_float

N = ir.named("n")
LENGTHS = [2, 3, 1, N, 4, 5, N, 8, 9, 16, 7, 17, 33, 2, 3, 1, N, 2 * N + 1, 70, 0]
VALUES_OF_N = [2, 1, 0, 5, 19]
MOST_ELEMENTS = 40_000
INTEGERS = [dtype for dtype in types.DTYPES if dtype.kind in "iu"]
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def volume(shape):
    return math.prod(sizes.evaluate(size, {"n": max(VALUES_OF_N)}) for size in shape)


@dataclass(frozen=True)
class Subject:
    graph: ir.Graph
    seed: int

    def arrays(self, n, is_wild):
        """Wild floats have ties, NaN and infinities, and wild integers reach their limits."""
        rng = np.random.default_rng([self.seed, n])
        return [_array(rng, x.type, n, is_wild) for x in self.graph.inputs]

    def __repr__(self):
        return f"seed {self.seed}\n{self.graph}"


def _extremes(dtype):
    return SPECIALS if is_float(dtype) else [np.iinfo(dtype).min, np.iinfo(dtype).max]


def _array(rng, type, n, is_wild):
    shape = [sizes.evaluate(size, {"n": n}) for size in type.shape]
    if type.dtype == bool:
        return np.asarray(rng.random(shape) < 0.5)
    if type.is_float:
        x = np.asarray(rng.standard_normal(shape))
        x = np.round(2 * x) / 2 if is_wild and rng.random() < 0.3 else x
    else:
        x = rng.integers(max(np.iinfo(type.dtype).min, -2), 9, shape)
    x, odd = np.array(x, type.dtype), _extremes(type.dtype)
    if is_wild and x.size and rng.random() < 0.6:
        for _ in range(rng.integers(1, 4)):
            x.flat[rng.integers(x.size)] = odd[rng.integers(len(odd))]
    return x


def random_subject(random, dtype=None, step=None):
    """By default from an input of any type, by several of the `STEPS`."""
    maker = _Maker(random, dtype)
    for _ in range(1 if step else random.randint(1, 9)):
        maker.grow(step)
    used = {source for x in maker.made for source in ir.graph.ancestry(x.node.inputs)}
    outputs = [x.node for x in maker.made if x.node not in used or random.random() < 0.1]
    read = set(ir.graph.ancestry(outputs))
    inputs = [x.node for i, x in enumerate(maker.inputs) if i == 0 or x.node in read]
    return Subject(ir.Graph(tuple(inputs), tuple(outputs)), random.randint(0, 999))


class _Maker:
    def __init__(self, random, dtype):
        self.random, self.pick = random, random.choice
        self.float = np.dtype(
            self.pick([*["float32"] * 3, "float64", "float64", "bfloat16", "float16"])
        )
        self.inputs, self.steps = [], [3, N, 2, N, 5, 1, 17, 0]
        self.fresh((N,), bool)  # tells n
        if dtype is None:
            dtype = self.float if random.random() < 0.7 else self.pick(types.DTYPES)
        self.made = [self.fresh(self.shape(self.pick([2, 1, 3, 4, 2, 3, 0])), dtype)]

    def grow(self, step=None):
        x = self.made[-1] if self.random.random() < 0.75 else self.pick(self.made)
        y = (step or self.pick(STEPS))(self, x)
        is_small = all(volume(z.shape) <= 9 * MOST_ELEMENTS for z in ir.graph.ancestry([y.node]))
        if is_small and volume(y.shape) <= MOST_ELEMENTS and y.ndim <= 6:
            self.made.append(y)

    def shape(self, rank, room=MOST_ELEMENTS // 4):
        shape = []
        for _ in range(rank):
            shape.append(self.pick([n for n in LENGTHS if volume([*shape, n]) <= room]))
        return tuple(shape)

    def axes(self, x):
        return tuple(axis for axis in range(x.ndim) if self.random.random() < 0.5)

    def fresh(self, shape, dtype):
        self.inputs.append(ir.placeholder(f"x{len(self.inputs)}", shape, dtype))
        return self.inputs[-1]

    def some(self, shape, dtype):
        """An earlier tensor, a constant, or an input that may be stretched or turned."""
        shape, dtype = tuple(shape), np.dtype(dtype)
        alike = [x for x in self.made if x.shape == shape]
        kind = self.pick(["input", "earlier", "earlier", "stretched", "turned", "number", "table"])
        if kind == "earlier" and alike:
            return self.cast(self.pick(alike), dtype)
        if kind == "stretched":
            return self.fresh([self.pick([n, 1]) for n in shape], dtype).broadcast_to(shape)
        if kind == "turned":
            return self.fresh(shape[::-1], dtype).T
        if kind == "number":
            return ir.full(shape, self.constant(dtype), dtype)
        if kind == "table" and all(isinstance(n, int) for n in shape) and volume(shape) < 999:
            return ir.as_tensor((np.arange(volume(shape)) % 7).reshape(shape).astype(dtype))
        return self.fresh(shape, dtype)

    def constant(self, dtype):
        if dtype.kind != "b" and self.random.random() < 0.2:
            return self.pick(_extremes(dtype))
        return self.pick([1, 0, 2, *[-1] * (dtype.kind == "i"), *[-1, 0.5, -1.5] * is_float(dtype)])

    def number(self, x):
        return x.astype(self.float) if x.dtype == bool else x

    def cast(self, x, dtype=None):
        dtype = self.pick(types.DTYPES) if dtype is None else np.dtype(dtype)
        if x.type.is_float and dtype.kind in "iu":
            # A float that does not fit has no defined result.
            x = ops.where(abs(x) < 100, abs(x) if dtype.kind == "u" else x, 3)
        return x.astype(dtype)

    def elementwise(self, x, names=tuple(p.SCALAR_FUNCTIONS)):
        op = p.Elementwise(self.pick(names))
        if types.kind(x.dtype) not in (kinds := op.definition.accepts):
            fitting = [dtype for dtype in types.DTYPES if types.kind(dtype) in kinds]
            x = self.cast(x, self.float if "f" in kinds else self.pick(fitting))
        if op.function == "select":
            condition = x < self.some(x.shape, x.dtype)
            return condition.apply(op, x, self.some(x.shape, x.dtype))
        others = [self.some(x.shape, x.dtype) for _ in range(op.definition.arity - 1)]
        first, *rest = self.random.sample([x, *others], op.definition.arity)
        return first.apply(op, *rest)

    def arithmetic(self, x):
        return self.elementwise(x, ("add", "multiply", "subtract", "relu", "maximum", "select"))

    def mixed(self, x):
        """As under autocast: a step in float32, between casts to 16 bits."""
        half = self.float if types.is_half(self.float) else self.pick(["bfloat16", "float16"])
        step = self.pick([_Maker.contract, _Maker.convolution, _Maker.elementwise, _Maker.centred])
        return step(self, x.astype(half).widened()).astype(half)

    def positions(self, x):
        if not x.ndim:
            return self.number(x) + ir.as_tensor(N // 2).astype(self.number(x).dtype)
        axis = self.random.randrange(x.ndim)
        ramp = ir.iota(x.shape[axis]).reshape(put((1,) * x.ndim, axis, x.shape[axis]))
        return ops.where(ramp < self.pick([2, N, N // 2]), x, self.some(x.shape, x.dtype))

    def reshape(self, x):
        factors = []
        for n in x.shape:
            divisors = [d for d in (2, 3, 4) if n % d == 0]
            factors += [d := self.pick(divisors), n // d] if divisors else [n]
        if self.random.random() < 0.3:
            factors = self.random.sample(factors, len(factors))
        shape = []
        for n in (*factors, *[1] * self.pick([0, 0, 1])):
            shape += [shape.pop() * n] if shape and self.random.random() < 0.4 else [n]
        return x.apply(p.Reshape(tuple(shape)))

    def transpose(self, x):
        return x.apply(p.Transpose(tuple(self.random.sample(range(x.ndim), x.ndim))))

    def flip(self, x):
        return x.apply(p.Flip(self.axes(x)))

    def lattice(self, x):
        places = [
            (self.pick([0, 1, -1, 2, -3, N // 2]), self.pick([1, 1, 2, 3]), self.pick(LENGTHS))
            if self.random.random() < 0.5
            else (0, 1, n)
            for n in x.shape
        ]
        fields = [tuple(place[i] for place in places) for i in range(3)]
        return x.apply(self.pick([p.Slice(*fields), p.Pad(*fields), p.Pad(*fields, self.fill(x))]))

    def concat(self, x):
        x = x if x.ndim else x[None]
        axis = self.random.randrange(x.ndim)
        lengths = [self.pick([x.shape[axis], *LENGTHS]) for _ in range(self.pick([1, 2, 0]))]
        pieces = [x, *(self.some(put(x.shape, axis, n), x.dtype) for n in lengths)]
        first, *rest = self.random.sample(pieces, len(pieces))
        return first.apply(p.Concat(axis), *rest)

    def interleave(self, x):
        steps = tuple(self.pick([1, 2, 3]) if a >= x.ndim - 2 else 1 for a in range(x.ndim))
        op = p.Interleave(steps, x.shape)
        first, *rest = (
            x.apply(phase) if self.random.random() < 0.6 else self.some(phase.shape, x.dtype)
            for phase in op.phases
        )
        return first.apply(op, *rest)

    def broadcast(self, x):
        x = ops.expand_dims(x, self.random.randint(0, x.ndim))
        return x.apply(p.Broadcast(tuple(self.pick(LENGTHS) if n == 1 else n for n in x.shape)))

    def reduction(self, x):
        return self.number(x).apply(self.pick([p.Sum, p.Sum, p.Max])(self.axes(x)))

    def centred(self, x):
        return self.number(x) - self.reduction(x)

    def slides(self, count):
        return tuple(
            p.Slide(
                self.pick([3, 2, 1, 5]),
                self.pick([1, 1, 2, 3]),
                self.pick([1, 1, 1, 2]),
                (self.pick([0, 1, 2, -1]), self.pick([0, 1, 3, -1])),
            )
            for _ in range(count)
        )

    def fill(self, x):
        return self.pick([1, types.lowest(x.dtype)])

    def window(self, x):
        slides = self.slides(min(x.ndim, self.pick([1, 2])))
        return x.apply(p.Window(slides, self.pick([0, self.fill(x)])))

    def unwindow(self, x):
        x = self.number(x)
        op = p.Unwindow(slides := self.slides(min(x.ndim, 2)), x.shape[-2:])
        taps = self.some(windowed_shape(x.shape, slides), x.dtype)
        return (taps * x.apply(p.Window(slides)) if self.pick([0, 1]) else taps).apply(op)

    def index(self, shape):
        return self.some(shape, self.pick(["int64", "int64", *INTEGERS]))

    def gather(self, x):
        x = x if x.ndim else x[None]
        batch = self.random.randrange(x.ndim)
        picks = self.shape(self.pick([1, 2, 0]), room=100)
        return x.apply(
            p.Gather(batch, has_runs=len(picks) == 1), self.index(x.shape[:batch] + picks)
        )

    def scatter(self, x):
        picks = self.random.randint(0, x.ndim)
        kind = self.pick([p.ScatterAdd, p.ScatterAdd, p.ScatterMax])
        op = kind(self.random.randint(0, picks), self.pick(LENGTHS))
        return self.number(x).apply(op, self.index(x.shape[:picks]))

    def scattered_products(self, x):
        x = self.cast(x, self.float).reshape((1,) * (3 - x.ndim) + x.shape)
        x = x.reshape(*x.shape[:2], ir.sizes.product(x.shape[2:]))
        other = self.some((*x.shape[:2], self.pick([8, 9, 16, 33])), x.dtype)
        products = x.apply(p.Contract("nak", "nar", self.pick(["nkr", "nrk"])), other)
        op = p.ScatterAdd(0, self.pick(LENGTHS), has_runs=True)
        return products.apply(op, self.index(x.shape[:1]))

    def tally(self, x):
        x = self.cast(x if x.ndim else x[None], self.pick(INTEGERS))
        return x.apply(p.Tally(self.pick([1, 2, 5])), self.index(x.shape))

    def contract(self, x):
        x = self.number(x)
        extents = dict(zip(string.ascii_lowercase, x.shape, strict=False))
        roles = {label: self.pick(["row", "sum", "row", "sum", "both"]) for label in extents}
        left = "".join(extents)
        for label in "yz"[: self.pick([1, 1, 0, 2])]:
            extents[label], roles[label] = self.pick([8, 9, 16, 33, *LENGTHS]), "column"

        def without(role):
            labels = [label for label in roles if roles[label] != role]
            return "".join(self.random.sample(labels, len(labels)))

        right, result = without("row"), without("sum")
        other = self.some([extents[label] for label in right], x.dtype)
        if self.pick([0, 1]):
            return other.apply(p.Contract(right, left, result), x)
        return x.apply(p.Contract(left, right, result), other)

    def convolution(self, x):
        x = self.cast(x, self.float)
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        slides = self.slides(min(x.ndim - 2, 2))
        windows, count = x.apply(p.Window(slides)), len(slides)
        lead, places, taps = "abcde"[: x.ndim - count - 1], "pq"[:count], "st"[:count]
        shape = self.pick([8, 9, 16, 3]), x.shape[len(lead)], *(slide.size for slide in slides)
        op = p.Contract(f"{lead}k{places}{taps}", f"fk{taps}", f"{lead}f{places}")
        return windows.apply(op, self.some(shape, x.dtype))

    def bits(self, x):
        if self.random.random() < 0.1:  # Spelled out, it has a thousand nodes.
            return self.cipher(x)
        key = self.some((), "uint64").broadcast_to(x.shape)
        return key.apply(p.Random(), self.cast(x, "uint64")) >> self.pick([60, 0])

    def cipher(self, x):
        key = self.some((), "uint64").broadcast_to(x.shape)
        block = key.apply(p.ChaCha20(), key, key, key, self.cast(x, "uint64"), key)
        return block[..., self.random.randrange(p.ChaCha20.WORDS)] >> self.pick([28, 0])

    def call(self, x):
        @ir.Composite
        def both(a, b):
            return a * b, a + b

        if self.pick([0, 1]):
            both.backward(lambda grads, a, b: (grads[0] * b + grads[1], grads[0] * a + grads[1]))
        return self.pick(both(self.number(x), self.some(x.shape, self.number(x).dtype)))

    def scan(self, x):
        """x is the first carry, or else the xs. The body is a few steps like any others."""
        outer = self.made
        is_sliced = x.ndim and x.shape[0] in self.steps and self.pick([0, 1])
        length = x.shape[0] if is_sliced else self.pick(self.steps)
        like = x.shape[1:] if is_sliced else x.shape
        if volume([length, *like]) > MOST_ELEMENTS // 4:
            return x
        init = [self.some(like, x.dtype) if is_sliced else x]
        init += [self.some(self.pick([like, like[:1], ()]), x.dtype)] * self.pick([0, 0, 1])
        xs = x if is_sliced else self.some((length, *self.pick([like, like[-1:], ()])), x.dtype)

        def body(carries, row):
            self.made = [*outer, *carries, row, self.pick(carries)]
            for _ in range(self.random.randint(1, 3)):
                self.grow()
            nexts = [self.next_carry(carry, row) for carry in carries]
            y = self.pick([*self.made[len(outer) :], *nexts, None])
            return nexts, y if y is None or volume([length, *y.shape]) <= MOST_ELEMENTS else None

        steps, self.steps = self.steps, [n for n in self.steps if isinstance(n, int) and n < 4]
        finals, ys = ops.scan(body, init, xs, self.pick([False, True]))
        self.made, self.steps = outer, steps
        first, *rest = self.random.sample(
            results := [*finals, *[ys] * (ys is not None)], len(results)
        )
        self.made += rest[: self.pick([0, 1, 2])]
        return first

    def next_carry(self, carry, row):
        """From what the body has made, summed over all axes from the first that does not fit."""
        y = self.cast(self.pick([self.made[-1], *self.made[-4:]]), carry.dtype)
        if y.shape != carry.shape:
            alike = [*map(operator.eq, y.shape, carry.shape), False]
            shared = alike.index(False)
            y = y.sum(range(shared, y.ndim)).astype(carry.dtype)
            y = y.reshape(y.shape, [1] * (carry.ndim - shared)).broadcast_to(carry.shape)
        if carry.dtype == bool:
            return self.pick([y, y != carry])
        y = y + row if row.shape == carry.shape[carry.ndim - row.ndim :] else y
        y = self.pick([y, y + carry, y * carry, ops.maximum(y, carry)])
        return ops.tanh(y) if carry.type.is_float and self.random.random() < 0.7 else y

    def barrier(self, x):
        """As at the start of a checkpoint's second copy."""
        return x.apply(p.Elementwise("stop_gradient", barrier=self.pick([1, 2])))

    def check(self, x):
        return ops.check(x, (x == x) | (x != x), "never")


STEPS = [
    *[_Maker.arithmetic, _Maker.elementwise] * 4,
    *[_Maker.reduction, _Maker.contract, _Maker.transpose, _Maker.reshape, _Maker.lattice] * 2,
    *(_Maker.cast, _Maker.positions, _Maker.flip, _Maker.concat, _Maker.interleave),
    *(_Maker.broadcast, _Maker.centred, _Maker.window, _Maker.unwindow, _Maker.convolution),
    *(_Maker.gather, _Maker.scatter, _Maker.gather, _Maker.scatter),
    *(_Maker.scattered_products, _Maker.tally, _Maker.mixed, _Maker.cast, _Maker.barrier),
    *(_Maker.bits, _Maker.call, _Maker.check, _Maker.scan, _Maker.scan),
]
