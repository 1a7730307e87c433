"""What the random programs have found, each in its smallest form."""

from functools import partial

import pytest
import torch
from against_eager import check, fixed_step, torch_compile, train_step
from random_programs import Program

import pullback as pb

slow = pytest.mark.slow


def program(code, *changes):
    """It follows `h = x + self.u`, and its last statement lists the results."""
    *statements, results = ["h = x + self.u", *code.split("; ")]
    calls = tuple(f"x, y, k = batch(5, 3); {x}" for x in changes or ["", ""])
    return Program("float64", tuple(statements), (results,), calls)


def quick_and_slow(cases, quick):
    return [pytest.param(x, id=k, marks=[slow] * (k not in quick)) for k, x in cases.items()]


STEPS = {
    "no_grad write to a view": "v = h.view(-1); with torch.no_grad(): v.mul_(3); v",
    "no_grad unsqueeze_": "with torch.no_grad(): h.unsqueeze_(0); h",
    "gradient of a detached tensor": "d = h.detach(); d.add_(self.w[0]); h.mul_(2); d[0], h",
    "zero_ still decays": "h.zero_(); h",
    "copy_ still decays": "h.copy_(x @ self.w); h",
    "write at a position from data": "h[k[0]] += 3; h[:k[1].abs()] *= 2; h",
    "write through data": "h.data.masked_fill_(x > 0, -9); h.softmax(1)",
    "sums of bools": "m = x > 0; m.index_put_((k,), m[0].clone(), accumulate=True); h, m.sign()",
    "integer powers": "e = k.flip(0) * 7; p = k**e; k.pow_(2); h, p, 2**k, k**5, k.byte() ** 9",
    "detach_ keeps its views": "v = h[0]; h.detach_(); h.add_(self.w[0]); v, h",
    "comparison in place": "x.gt_(0); h.lt_(self.w[0]); h",
    "written attribute in Python": "self.plain.copy_(x[0]); h * self.plain.tolist()[1]",
    "attribute as an array": "h * float(self.plain.numpy()[0])",
    "gradient in a literal": "v = torch.tensor([1.0, 2.0]); v[0] = h.sum(); v",
    "written view of a literal": "v = torch.tensor(1); v.view(1).add_(k[0]); h * v.item()",
    "no_grad pad": "with torch.no_grad(): v = F.pad(h, (1, 1)); v[0] += 1; h, v",
    "empty batch norm": "F.batch_norm(h[:0], self.b[0], self.b[1], training=True); h",
    "row of a size from data": "h[k > 0] = self.u[self.u > -9]; h",
    "foreach": "torch._foreach_mul_([h, self.b], 2); h",
    "cond": "cond(h.sum() > 0, torch.sin, torch.cos, (h,))",
    "assigned buffer": "self.b = self.b * 0.5 + h.detach().sum(0); h * self.b[0]",
    "written and assigned buffer": "self.b.mul_(2); self.b = self.b + 1; h * self.b[0]",
    "kept view of a weight": "self.kept = self.w[1].detach(); h",
    "kept view of an attribute": "self.plain.add_(1); self.kept = self.plain[1:]; h",
    "kept view of a new buffer": "self.b.add_(1); self.b = -self.b; self.kept = self.b[0]; h",
    "attribute that is only detached": "v = self.plain.data; h",
    "attribute drawn into the graph": "self.plain.sub_(h[0]); h, self.plain * 2",
}
COMPILED = {
    "gradient of a detached result": "d = (x * 2).detach(); d.add_(self.w[0]); d.detach(), d",
}
REFUSED = {
    "x.unsqueeze_(1); h": "changing the shape",
    "self.b.t_(); h": "changing the shape",
    "self.plain.unsqueeze_(0); h": "changing the shape",
    "v = self.w * 2; with torch.no_grad(): v.t_(); v": "under no_grad",
    "v = h.tanh(); v.data.clamp_(0); v": "through detach",
    "v = h.chunk(2)[0]; v.data.zero_(); v": "a split's part",
    "self.plain.add_(1); self.b = self.plain.expand(3, 4); h": "another tensor's memory",
    "self.b.add_(self.plain * 2); self.plain = self.b[0]; h": "shares memory",
    "x.numpy()[0] = 1; h * x": "through its numpy",
    "a = x.numpy(); a *= 2; h * x": "through its numpy",
    "import numpy; numpy.negative(x.numpy(), out=x.numpy()); h * x": "through its numpy",
    "v = h.t(); h.unsqueeze_(1); v": "behind a view",
    "v = h.movedim(0, 0); h.unsqueeze_(0); v": "behind a view",
    "v = Reversed.apply(self.u); v.unsqueeze_(1); h, v": "an autograd.Function",
    "h[0].relu_(); h.data.neg_(); h": "through detach",
}


@pytest.mark.parametrize("code", quick_and_slow(STEPS, list(STEPS)[::3]))
def test_step(code):
    assert not check(program(code), fixed_step)


@pytest.mark.parametrize("code", quick_and_slow(COMPILED, []))
def test_torch_compile(code):
    assert not check(program(code), torch_compile)


@slow
@pytest.mark.parametrize(
    "code", ["h.reshape(-1).mul_(2); h", "x.contiguous().add_(1); h * x.is_contiguous()"]
)
def test_a_view_or_a_copy_by_the_strides_of_each_batch(code):
    assert not check(program(code, "", "x = transposed(x)", "x = with_gaps(x)", ""), train_step)


@slow
def test_numbers_wrap_around_short_integers():
    code = "v = (x * 300).byte(); h, v, v.char().copy_(x * 300), v < -1, v * -1"
    assert not check(program(code), partial(fixed_step, target="cpu"))


@slow
def test_an_expanded_axis_has_no_say_in_a_results_layout():
    code = "v = x.t() + self.w[:, :1]; v.ravel().mul_(2); v"
    expand = "x = x[:1].expand_as(x)"
    assert not check(program(code, "", expand, f"x, y, k = batch(3, 3); {expand}"), train_step)


@slow
@pytest.mark.parametrize("code", REFUSED)
def test_refused(code):
    with pytest.raises(pb.UnsupportedError, match=REFUSED[code]):
        check(program(code), train_step)


@slow
def test_a_batch_that_is_the_models_own_buffer():
    calls = "x, y, k = batch(3, 3)", "x, y, k = batch(3, 3); x = model.b"
    assert not check(program("self.b = self.b * 2; h * x", *reversed(calls)), fixed_step)
    with pytest.raises(pb.UnsupportedError, match=r"expected batch\[0\] to share no memory"):
        check(program("self.b.mul_(2); h * x", *calls), fixed_step)


def test_assigning_to_one_of_two_tied_buffers_is_refused():
    model, calls = program("self.b = self.b + self.tied; h").start()
    model.register_buffer("tied", model.b)
    with pytest.raises(pb.UnsupportedError, match="two buffers that are the same tensor"):
        fixed_step(model)(*next(calls))


@slow
def test_micro_batches_leave_an_assigned_buffer_to_its_holder():
    model, calls = program("self.c = self.c + 1; h").start()
    optimizer, batch = torch.optim.SGD(model.parameters()), (*next(calls), None)
    options = {"target": "reference", "micro_batches": "mean"}
    step = pb.train_step(model, lambda y, _: y[0].mean(), optimizer, batch, **options)
    held = model.c
    step.evaluate(*batch)
    assert model.c is held
    step.accumulate(*batch)
    step(*batch)
    assert (held.tolist(), model.c.tolist()) == ([0, 1, 2, 3], [2, 3, 4, 5])
