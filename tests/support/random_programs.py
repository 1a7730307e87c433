"""Random torch programs, as Python source: `print(random_program(seed))`.

A program grows one statement at a time, and keeps those that eager torch runs and differentiates.
"""

import linecache
import random
import textwrap
import warnings
from dataclasses import dataclass, field, replace

import torch

HEAD = """\
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

def draw(*shape):
    return torch.randn(shape, dtype=torch.{dtype})

def batch(n, m):
    x, y, k = draw(n, 4), draw(n, m, 2), torch.randint(-3, 4, (n,))
    return x, y, k

def transposed(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)

def with_gaps(x):
    return torch.stack([x, x], -1)[..., 1]

def cond(is_true, first, second, operands):
    if torch.compiler.is_compiling():  # Eagerly, torch.cond takes long.
        return torch.cond(is_true, first, second, operands)
    return (first if is_true else second)(*operands)

class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u = torch.nn.Parameter(draw(4, 4)), torch.nn.Parameter(draw(4))
        self.b, self.c = torch.nn.Buffer(draw(3, 4)), torch.nn.Buffer(torch.arange(4))
        self.plain = draw(4)
        self.count, self.rate = 0, 0.5

    def forward(self, x, y, k):
"""
SIZES = (2, 3, 4, 6, 7, 2, 3, 4, 6, 1, 0)
GIVEN = ("x", "y", "k", "self.w", "self.u", "self.b", "self.c", "self.plain")

# What the caller does to the model or to the batch before a call.
BEFORE = (
    "x = transposed(x)",
    "y = transposed(y)",
    "x = with_gaps(x)",
    "y = with_gaps(y)",
    "x = x[:1].expand_as(x)",
    "x = y.flatten(1)[:, :4]",
    "model.rate += 0.25",
    "model.train(not model.training)",
    "model.b.mul_(0.5)",
    "model.plain = draw(4)",
    "model.b = transposed(model.b)",
    "model.w.requires_grad_(not model.w.requires_grad)",
)

# A field is a method of `Fields`. Those with the same name get the same text.
FIRSTS = """
x * self.u | x @ self.w | self.w * 2 | y * self.u[:2] | self.b + self.u | x.t() + self.w[:, :1]
x - self.u | y + self.u[1:3]
"""
VIEWS = """
{a}[{index}] | {a}[{index}] | {a}[{index}] | {a}[{index}] | {a}.t() | {a}.mT
{a}.transpose({d}, {e}) | {a}.permute({order}) | {a}.movedim({d}, {e}) | {a}.view(-1)
{a}.reshape(-1) | {a}.flatten({d}) | {a}.reshape(-1, 2) | {a}.view(2, -1) | {a}.view_as({b})
{a}.reshape({a}.shape[{d}], -1) | {a}.reshape({a}.shape[::-1]) | {a}.unflatten({d}, (2, -1))
{a}.unsqueeze({d}) | {a}.squeeze({d}) | {a}.squeeze() | {a}.expand(2, *{a}.shape)
{a}.expand_as({b}) | {a}.contiguous() | {a}.to({dtype}) | {a}.type_as({b}) | {a}.detach()
{a}.detach() | {a}.data | {a}.select({d}, {i}) | {a}.narrow({d}, {i}, {small})
{a}.narrow({d}, 0, {a}.shape[{d}] // 2) | {a}.unbind({d})[{i}] | {a}.split({small}, {d})[{i}]
{a}.chunk({small}, {d})[{i}] | {a}.tensor_split(2, {d})[{i}] | {a}.diagonal({i}, {d}, {e})
{a}.split([1, {a}.shape[{d}] - 1], {d})[{i}] | {a}.diagonal() | {a}.unfold({d}, {small}, {step})
torch.broadcast_tensors({a}, {b})[0] | torch.atleast_2d({a}) | {a}.ravel() | {a}
{a}.as_strided((2, 2), (1, 2)) | {a}.flatten(0, {d}) | {a}.reshape({size}, -1) | {a}.double()
torch.view_as_real(torch.view_as_complex({a})) | torch.view_as_complex({a}).imag | {a}.real
"""
POINTWISE = """
{a} {sign} {b} | {a} {sign} {b} | {a} {sign} {b} | {a} {sign} {number} | {number} - {a} | -{a}
{a}.{function}() | {a}.{function}() | {a}.clone() | {a} / ({b}.abs() + 1) | {a} ** 2
{a} {compare} {b} | {mask} | {mask} & ({b} {compare} 0.3) | torch.where({mask}, {a}, {b})
torch.where({mask}, {number}, {b}) | {a}.masked_fill({mask}, {number}) | torch.maximum({a}, {b})
{a} ** {b} | 2 ** {a} | torch.minimum({a}, {b}) | {a}.logical_xor({b}) | ~{a} | {a}.fmod(2)
{a} / 2 | {a}.clamp({b}, None) | {a}.round() | {a} * {b}.sum() | {a} + {b}.max()
{a} {compare} {number}
{a}.clamp(-1, {number}) | torch.add({a}, {b}, alpha=2) | {a} // 2 | {a} % 3
torch.lerp({a}, {b}, 0.25) | torch.addcmul({a}, {a}, {b}) | torch.zeros_like({a})
torch.full_like({a}, {number}) | {a}.new_ones({a}.shape) | F.dropout({a}, 0.0) | F.gelu({a})
{a}.clone(memory_format=torch.contiguous_format) | torch.div({a}, 2, rounding_mode="trunc")
"""
OTHERS = """
{a}.{reduction}({d}) | {a}.{reduction}({d}, keepdim=True) | {a}.{reduction}() | {a}.cumsum({d})
{a}.max({d}).values | {a}.softmax({d}) | {a}.logsumexp({d}) | {a}.sort(dim={d}, stable=True)[0]
{a} @ self.w | F.linear({a}, self.w, self.u) | {a} @ {any} | {a} @ {a}.mT | {a} * self.u
torch.outer({a}.flatten()[:3], self.u) | torch.einsum("i...,i...->...", {a}, {b})
torch.cat([{a}, {b}], {d}) | torch.stack([{a}, {b}], {d}) | {a}.flip({d}) | {a}.roll({i}, {d})
{a}.repeat_interleave(2, {d}) | {a}.tile(2) | {a}.tril({i}) | F.pad({a}, ({i}, {small}))
{a}[{picks}] | {a}[{picks}] | {a}.index_select({d}, {places}) | {a}[{mask}].sum()
{a}.gather({d}, {a}.argmax({d}, keepdim=True)) | ({a}[{mask}] * 2).cos().sum()
{a} * {b}.flatten().tolist()[0] | torch.tensor({number}) | torch.tensor([0.5, 1.5])
{a}.index_add({d}, {places}, {a}.index_select({d}, {places})) | {a}.diag_embed()
torch.arange({size}) | {a}.new_zeros({size}, 4) | F.layer_norm({a}, {a}.shape[-1:])
{a}.slice_scatter({a}.narrow({d}, 0, 1) * 2, {d}, 0, 1) | {a} * {b}.sum().item()
cond({b}.sum() > 0.1, lambda t: t.sin(), lambda t: t.cos() * 2, ({a},))
checkpoint(lambda t: (t * {b}).sin(), {a}, use_reentrant=False) | Reversed.apply({a})
torch.autograd.grad({a}.sin().sum(), self.u, create_graph=True)[0] | {a}.topk(2, {d})[0].sum({d})
F.batch_norm(-{a}, self.b[0], self.b[1].abs(), self.u, training=True) | F.embedding(k % 4, self.w)
F.cross_entropy({a}, k % 2) | sum(row * i for i, row in enumerate({a})) + self.u.sum()
{a}.take_along_dim({a}.argsort(dim={d}, stable=True), {d}) | {a}.diff(dim={d}) | {a}.cumprod({d})
torch.tensor([{number}, {size}]) | {a}.sum({d}) / max({size}, 1) | {a}.sum(dtype={dtype})
{a}.repeat({size}, *[1] * {a}.ndim) | torch.eye({size}) | F.one_hot(k % 3, 3) | {a}.count_nonzero()
torch.linspace(0, 1, {size}) | F.avg_pool1d({a}, 2) | F.conv1d({a}[:, None], self.w[:, None, :2])
"""
WRITES = """
{a} {sign}= {source} | {a} {sign}= {number} | {a}.add_({source}) | {a}.mul_({source})
{a}.mul_({number}) | {a}.sub_({source}, alpha=2) | {a}.{function}_() | {a}.copy_({source})
{a}.zero_() | {a}.fill_({number}) | {a}.fill_({source}.sum()) | {a}.clamp_(min={number})
{a}.masked_fill_({mask}, {number}) | {a}[{mask}] = {number} | {a}[{mask}] *= 2
{a}[{index}] = {number} | {a}[{index}] {sign}= {number} | {a}[{index}] = {source}[{index}]
{a}[{index}] {sign}= {source}[{index}] | {a}[{index}] = {source}.sum()
{a}[{index}].{function}_() | {a}[{picks}] = {number} | {a}[{picks}] += {number}
{a}[:k[0].abs()] *= 2 | {a}[{picks}] = {source}[{picks}] * 2
{a}.put_(k[:1], {source}.flatten()[:1])
{a}.masked_scatter_({mask}, {a}.flip({d})) | {a}.index_copy_({d}, k[:1] * 0, {a}.sum({d}, True))
{a}.scatter_add_({d}, {a}.argmin({d}, True), {a} * 2) | {a}.div_({source}.abs() + 1) | {a} //= 2
{a}.gt_({source}) | {a} |= {source}
{a} %= 2 | {a}.pow_(2) | {a}.sign_() | {a}.addmm_({a}.clone(), self.w)
for i in range({size}): {a}[i] {sign}= i | for row in {a}.split(2): row.add_(1)
{a}.detach().add_({source})
torch.matmul({a}.clone(), self.w, out={a}) | torch.cat({a}.clone().split(1)[::-1], out={a})
{a}[{mask}] = {source}[{mask}] | {a}[0] = {a}[-1] | {a}[1:] = {a}[:-1].clone()
{a}[0], {a}[-1] = {a}[-1].clone(), {a}[0].clone() | {a}.cumsum_({d}) | {a}.tril_()
{a}.index_add_({d}, {places}, {source}.index_select({d}, {places})) | {a}.fill_diagonal_(2)
{a}.index_fill_({d}, {places}, {number}) | {a}.lerp_({source}, 0.25) | {a}.mul_({a})
{a}.scatter_({d}, {a}.argmax({d}, keepdim=True), {number}) | {a}.addcmul_({source}, {source})
{a}.index_put_(({a}.new_zeros(2).long(),), {source}[0], accumulate=True)
torch.add({source}, {number}, out={a}) | torch.mul({a}, {source}, out={a})
torch.cumsum({source}, {d}, out={a}) | torch.where({mask}, {a}, {source}, out={a})
torch._foreach_mul_([{a}], 2) | F.relu({a}, inplace=True)
"""
# Eager torch crashes on a hook for a stale view, unless its `grad_fn` is asked for first.
RARE_WRITES = """
{a}.t_() | {a}.unsqueeze_({d}) | {a}.squeeze_({d}) | {a}.transpose_({d}, {e}) | {a}.detach_()
self.b = self.b * 0.5 + {a}.detach().sum() | self.b = {a}.detach().flatten()[:1] + self.b
self.plain = self.plain + {a}.detach().sum() | self.c = self.c.flip(0) | self.count += 1
self.b.data = self.b + 1 | self.kept = {a}.detach() | self.rate *= 0.5
{a}.grad_fn and {a}.register_hook(lambda grad: grad * 2)
self.b = self.b.flip(0) | self.plain = {a}.detach()
"""
CONDITIONS = """
{size} > 2 | {size} % 2 | {size} == 1 | {a}.numel() | self.training | self.count % 2
self.rate > 0.6 | {a}.sum() > 0.1 | ({mask}).any() | {a}.is_contiguous()
"""


_CUT = "[t.detach_() for t in (model.b, model.plain) if t.requires_grad]"
"""Eager torch would go back through one call's graph in the next."""
_ERRORS = (
    RuntimeError,
    IndexError,
    ValueError,
    TypeError,
    ZeroDivisionError,
    UserWarning,
    AttributeError,
)


def _split(table):
    return [x.strip() for line in table.strip().splitlines() for x in line.split(" | ")]


@dataclass(frozen=True)
class Program:
    dtype: str
    statements: tuple = ()
    results: tuple = ()
    calls: tuple = ("x, y, k = batch(5, 3)",)
    """The code that precedes each. It sees `model`."""

    def __str__(self):
        body = "\n".join([*self.statements, f"return [{', '.join(self.results)}]"])
        calls = "".join(f"    {x}\n    yield x, y, k\n    {_CUT}\n" for x in self.calls)
        head = HEAD.format(dtype=self.dtype)
        return f"{head}{textwrap.indent(body, ' ' * 8)}\n\ndef calls(model):\n{calls}"

    def start(self):
        """A new model, and its batches. Both are the same each time."""
        names = {"__name__": "program"}
        linecache.cache["program.py"] = 0, None, (text := str(self)).splitlines(True), "program.py"
        exec(compile(text, "program.py", "exec"), names)
        torch.default_generator.manual_seed(0)
        model = names["Model"]()
        return model, names["calls"](model)

    def is_valid(self):
        """Whether eager torch trains it, on numbers of a moderate size."""
        model, calls = self.start()
        try:
            for batch in calls:
                model.zero_grad()
                results = model(*batch)
                loss_of(results).backward()
                grads = [x.grad for x in model.parameters() if x.grad is not None]
                if not grads or not all(map(_is_moderate, [*results, *model.buffers(), *grads])):
                    return False
        except _ERRORS:
            return False
        return True


def loss_of(results):
    return sum(y.sin().sum() for y in results if y.is_floating_point())


def _is_moderate(x):
    return x.ndim < 5 and x.numel() < 500 and bool((x.double().abs() < 1e3).all())


def _cells(x):
    """Where its elements lie in its storage."""
    count = x.untyped_storage().nbytes() // x.element_size()
    return (
        torch.arange(count).as_strided(x.shape, x.stride(), x.storage_offset()).flatten().tolist()
    )


def _broadcasts(x, y):
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))


class Fields(dict):
    """Fills in one template, around the tensor `a`."""

    def __init__(self, choices, tensors, a):
        super().__init__(a=a)
        self.choices, self.tensors, self.tensor = choices, tensors, tensors[a]

    def __missing__(self, name):
        self[name] = getattr(self, name)()
        return self[name]

    def pick(self, table):
        return self.choices.choice(_split(table)).format_map(self)

    def any(self):
        return self.choices.choice(list(self.tensors))

    def b(self):
        return self.choices.choice(
            [k for k, x in self.tensors.items() if _broadcasts(x, self.tensor)]
        )

    def source(self):
        """What a write to `a` reads. torch leaves the result open if they overlap in part."""
        x, y = self.tensor, self.tensors[self["b"]]
        is_shared = x.untyped_storage() is y.untyped_storage() and set(_cells(x)) & set(_cells(y))
        return f"{self['b']}.clone()" if is_shared else self["b"]

    def d(self):
        rank = max(self.tensor.ndim, 1)
        return self.choices.randrange(-rank, rank)

    e = d

    def order(self):
        return self.choices.sample(range(self.tensor.ndim), self.tensor.ndim)

    def i(self):
        return self.choices.choice([0, 0, 1, 1, -1, -1, 2, -2])

    def small(self):
        return self.choices.choice([1, 2, 2, 3])

    step = small

    def size(self):
        return self.pick(
            "x.shape[0] | x.shape[0] | y.shape[1] | {a}.shape[{d}] | x.shape[0] // 2"
            " | (y.shape[1] + 1) | x.shape[0] % 3 | min(x.shape[0], 3) | (x.shape[0] - 1)"
        )

    def number(self):
        return self.pick(
            "2 | -1 | 3 | 0.5 | -0.25 | 1.5 | 0 | True | {size} | self.rate | self.count"
        )

    def index(self):
        parts = (
            "0 | -1 | 1 | : | : | 1: | :-1 | :2 | -2: | ::2 | 1::2 | 1:3 | 2:1 | :7 | None | ..."
        )
        parts += " | :{size} | {size}: | -{size}:"
        count = self.choices.randint(1, max(self.tensor.ndim, 1))
        return ", ".join(self.pick(parts) for _ in range(count))

    def places(self):
        return self.pick("k.abs().long() % {a}.shape[{d}] | torch.tensor([1, 0, 1])")

    def picks(self):
        return self.pick(
            "k | [0, -1] | :, k | ..., [1, 0] | k, k | k[:, None], [0, 1] | k, :, 0 | k > 0, 0"
            " | self.c % 2 | torch.arange({a}.shape[0]), -1 | None, k | k[0] | k[0], [0, 1]"
        )

    def mask(self):
        return self.pick("({a} > 0.1) | ({a} < -0.3) | ({b} > 0.2)")

    def sign(self):
        return self.choices.choice("++-**")

    def compare(self):
        return self.pick("< | >= | == | !=")

    def function(self):
        return self.pick("sin | cos | tanh | sigmoid | relu | abs | neg | square | floor | exp")

    def reduction(self):
        return self.pick("sum | sum | mean | amax | prod | argmax | any | var")

    def dtype(self):
        return "torch." + self.pick(
            "float64 | float64 | float32 | int64 | int32 | int8 | uint8 | bool"
        )


@dataclass
class _Writer:
    choices: random.Random
    program: Program
    weights: list
    """Of views, pointwise operators, others, writes and rare writes."""
    tensors: dict = field(default_factory=dict)
    """Each name's value after the statements so far."""
    unread: list = field(default_factory=list)

    def add(self, statement, name=None):
        """Whether eager torch has taken it."""
        names = tuple(dict.fromkeys([*self.tensors, *filter(None, [name])]))
        longer = replace(self.program, statements=(*self.program.statements, statement))
        model, calls = replace(longer, results=names).start()
        try:
            values = model(*next(calls))
            tracked = [model.u, *(x for x in values if x.requires_grad)]
            torch.autograd.backward(tracked, [x.detach() for x in tracked])
        except _ERRORS:
            return False
        if not all(map(_is_moderate, values)):
            return False
        self.program, self.tensors = longer, dict(zip(names, values, strict=True))
        return True

    def fields(self):
        """Recent values are the likeliest, which makes chains."""
        names = list(self.tensors)
        pool = names[len(GIVEN) :][-3:] if self.choices.random() < 0.7 else names
        return Fields(self.choices, self.tensors, self.choices.choice(pool or names))

    def write_statement(self):
        fields, chance = self.fields(), self.choices.random
        name = f"v{len(self.tensors) - len(GIVEN)}"
        tables = [VIEWS, POINTWISE, OTHERS, WRITES, RARE_WRITES]
        (table,) = self.choices.choices(tables, self.weights)
        statement = fields.pick(table)
        if table in (WRITES, RARE_WRITES):
            cells = _cells(fields.tensor)
            is_weight = fields.tensor.untyped_storage() in self._weights()
            if is_weight or len(set(cells)) < len(cells):
                return
            name = None
            if chance() < 0.1:
                statement = f"if {fields.pick(CONDITIONS)}:\n    {statement}"
        elif table is POINTWISE and chance() < 0.12:
            statement = f"{name} = {statement} if {fields.pick(CONDITIONS)} else {fields['a']}"
        else:
            statement = f"{name} = {statement}"
        if chance() < (0.5 if "out=" in statement else 0.1):
            statement = f"with torch.no_grad():\n{textwrap.indent(statement, '    ')}"
        if chance() < 0.06:
            statement += "\ntorch._dynamo.graph_break()"
        if self.add(statement, name):
            read = [fields["a"], fields.get("b")] if name else []
            self.unread = [*(x for x in self.unread if x not in read), name or fields["a"]]

    def _weights(self):
        return [self.tensors[x].untyped_storage() for x in ("self.w", "self.u")]


def random_program(seed, sizes=SIZES):
    """Its batches have one of `sizes` examples each, or any one size if that is None."""
    choices = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "An output with one or more elements was resized")
        while (program := _attempt(choices, sizes)) is None:
            pass
    return program


def _attempt(choices, sizes):
    dtype = "float64" if choices.random() < 0.85 else "float32"
    weights = [x * choices.choice([0.3, 1, 1, 2]) for x in (9, 4, 5, 14, 1.5)]
    writer = _Writer(choices, Program(dtype), weights, dict.fromkeys(GIVEN))
    writer.add(f"v0 = {choices.choice(_split(FIRSTS))}", "v0")
    if choices.random() < 0.25:
        writer.add(writer.fields().pick("v1 = ({a} * 3).to({dtype})"), "v1")
    length = choices.randint(4, 10)
    while len(writer.program.statements) < length:
        writer.write_statement()
    results = tuple(dict.fromkeys(["v0", *writer.unread[-3:]]))
    program = replace(writer.program, results=results, calls=())
    n, m = 5, 3
    for _ in range(6):
        if sizes or not program.calls:
            if choices.random() < (0.6 if program.calls else 0.2):
                n = choices.choice(sizes or SIZES[:-1])
            if choices.random() < 0.1:
                m = choices.choice([0, 1, 2, 4])
        before = f"; {choices.choice(BEFORE)}" if choices.random() < 0.15 else ""
        longer = replace(program, calls=(*program.calls, f"x, y, k = batch({n}, {m}){before}"))
        if longer.is_valid():
            program = longer
        elif sizes or not program.calls:
            n, m = 5, 3
        if len(program.calls) == (3 if sizes else 2):
            return program
    return None
