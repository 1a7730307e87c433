"""Grouped products, ranks, scatters through views, RoiAlign and linear algebra, in a step."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from eager_training import Formula, Twins, assert_same, eager_step, normal, sgd, state_of, weight

import pullback as pb
from tests.compiler.frontends.torch.test_rules import check, seeded, with_ties  # noqa: F401


def with_gaps(*shape):
    return torch.where(torch.rand(shape) < 0.1, math.nan, with_ties(*shape))


def test_medians_and_modes():
    def ranks(x):
        x = torch.cat([x, x[..., :1]], -1)
        found = *x.median(-1), *x.nanmedian(-1, True), x.median(), x.nanmedian()
        return [y.nan_to_num(7) for y in (*found, *x.nan_to_num().mode(2))]

    check(ranks, make_input=with_gaps)


@pytest.mark.slow
def test_searches_and_histograms():
    def counts(x):
        rows, order = x.sort(-1)
        return [
            x,
            torch.searchsorted(rows, x[..., :2].contiguous()),
            torch.searchsorted(x, x / 2, side="right", sorter=order, out_int32=True),
            torch.searchsorted(rows[:, 0, 0, 0].sort()[0], 0.5),
            torch.bucketize(x / x, rows[0, 0, 0], right=True),
            x.detach().histc(7, -1, 0.5),
            x.detach().histc(3),
            torch.ones_like(x).histc(4),
        ]

    check(counts, make_input=with_ties)


def test_scatters_through_views():
    def scatters(x):
        return [
            x.slice_scatter(x[:, :, :2].sin(), 2, 1, None, 2),
            x.select_scatter(x[..., 0].cos(), -1, -2),
            x.diagonal_scatter(x[..., 0].exp(), 1, 2, 3),
            x.index_reduce(2, torch.tensor([1, 3, 1]), x[:, :, :3].sin(), "amax"),
        ]

    check(scatters)


@pytest.mark.slow
def test_linear_algebra():
    def solves(x):
        a, b = x[..., :5], x[..., 5:]
        factor = torch.linalg.cholesky(a @ a.mT + torch.eye(5), upper=True)
        return [
            torch.cholesky_solve(b, factor, upper=True),
            torch.linalg.solve_triangular(factor, b.mT, upper=True, left=False),
            torch.linalg.solve(a, b.mT, left=False),
            torch.linalg.solve(a, b[..., 0]),
            torch.linalg.cholesky_ex(a + 2 * torch.eye(5)).info,
            a.inverse(),
            a.det(),
            *a.slogdet(),
        ]

    check(solves, shape=(2, 5, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.linalg.cholesky, "a positive definite matrix"),
        (torch.inverse, "an invertible matrix"),
    ],
)
def test_a_bad_matrix_changes_nothing(function, message):
    model = Formula(lambda m, x: function(x * m.w), w=torch.nn.Parameter(torch.ones(1)))
    good = torch.eye(2).expand(3, 2, 2).double().clone()
    twins = Twins(model, F.mse_loss, (good, good * 2))
    twins.check_step(good, good * 2)
    before = state_of(twins.model, twins.optimizer)
    with pytest.raises(pb.PullbackError, match=message):
        twins(good.index_fill(0, torch.tensor(1), 0), good)
    assert_same(state_of(twins.model, twins.optimizer), before)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, -1])
def test_one_program_serves_any_number_of_boxes(ratio):
    def batch(images, count):
        corners = torch.rand(count, 2, 2).double().cumsum(1).flatten(1) * 6
        rois = torch.cat([torch.randint(images, (count, 1)), corners], 1)
        return normal(images, 3, 7, 8), rois, normal(count, 3, 2, 2)

    def forward(m, x, rois):
        return torchvision.ops.roi_align(x * m.w, rois, 2, 0.8, ratio, True)

    twins = Twins(Formula(forward, w=weight(3, 7, 8)), F.mse_loss, batch(2, 5))
    for images, count in (3, 9), (2, 4):
        twins.check_step(*batch(images, count))
    assert "float64[batch, 5]" in twins.step.explain()


def experts(m, x):
    """Each row goes to one of four, of which the third gets none."""
    chosen, order = (x[:, 0] > 0).long().add(x[:, 1] > 0).square().clamp(max=3).sort(stable=True)
    ends = chosen.bincount(minlength=4).cumsum(0).int()
    return torch._grouped_mm(x[order], m.w.mT, ends).tanh()


ENDS = torch.tensor([4, 4, 12, 16], dtype=torch.int32)
GROUPED = {
    "rows": experts,
    "columns": lambda m, x: torch._grouped_mm(m.w, x.T, ENDS).T,
    "depth": lambda m, x: torch._grouped_mm(x.T, x @ m.w[0].T, ENDS).sin().sum(0),
    "batch": lambda m, x: torch._grouped_mm(x.view(4, 4, 16), m.w.mT).flatten(0, 1),
}


@pytest.mark.parametrize(
    ("form", "target"),
    [*((x, "reference") for x in GROUPED), pytest.param("rows", "cpu", marks=pytest.mark.slow)],
)
def test_grouped_products(form, target):
    """torch has them in float32 only."""
    start, batch = torch.randn(4, 32, 16) / 4, (torch.randn(16, 16), torch.randn(16, 32))
    ours, theirs = (Formula(GROUPED[form], w=torch.nn.Parameter(start.clone())) for _ in range(2))
    loss = pb.train_step(ours, F.mse_loss, sgd(ours), batch, target=target)(*batch)
    torch.testing.assert_close(loss, eager_step(theirs, F.mse_loss, sgd(theirs), batch))
    torch.testing.assert_close(ours.w - start, theirs.w - start, rtol=1e-4, atol=1e-6)


def test_offsets_are_checked():
    product = pb.compile(pb.ops.grouped_matmul, target="reference")
    x, w = torch.ones(3, 2), torch.ones(2, 2, 1)
    x[2] = math.nan
    assert product(x, w, torch.tensor([1, 2])).flatten().tolist() == [2, 2, 0]
    for ends in [2, 1], [1, 4], [-1, 2]:
        with pytest.raises(pb.PullbackError, match=r"offsets that ascend within \[0, 3\]"):
            product(x, w, torch.tensor(ends))
