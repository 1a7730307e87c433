"""Attention, logits and sampled columns on a GPU, in walks and in strips, against eager torch."""

import math

import attention_forms as forms
import gpu_checks
import pytest
import torch
import torch.nn.functional as F
from attention_forms import HEADS, WIDTH, Layer, batch_of, distances, inputs, scores
from eager_training import Twins
from gpu_checks import LENGTH, compiling, derivatives, through_pullback
from private_training import check_private_step

from pullback.backends.gpu.schedule import walks
from pullback.backends.gpu.schedule.walk_tiles import WalkTile

CHECKED = "cuda-sim:check"
SIMULATED = "cuda-sim"
slow = pytest.mark.slow


def named(*cases):
    return pytest.mark.parametrize("form", cases, ids=lambda form: form.__name__)


def test_attention_is_one_walk_and_its_gradients_are_three():
    stages = gpu_checks.attention(forms.fused_padded, SIMULATED, length=97)
    assert len(stages.having("over a span")) == 4 and not stages.having("atomics")
    assert stages.largest() == 2 * HEADS * 97


def test_strips_hold_some_rows_of_all_heads():
    stages = gpu_checks.attention(forms.fused_padded, SIMULATED, walks=False)
    assert stages.having("%columns")
    assert stages.largest() == 2 * HEADS * 128 * 136


@slow
@named(forms.fused_grouped, forms.finite_fills)
def test_a_form_in_walks(form):
    assert gpu_checks.attention(form, SIMULATED).largest() < LENGTH**2


@slow
def test_a_second_derivative():
    assert gpu_checks.attention(forms.window, SIMULATED, order=2).largest() < LENGTH**2


@slow
@named(forms.learned_bias, forms.spelled_out)
def test_a_backward_pass_that_fits_no_walk_runs_in_strips(form):
    stages = gpu_checks.attention(form, SIMULATED)
    assert len(stages.having("walk")) == 1 and stages.has_strips


@slow
@pytest.mark.parametrize(("name", "target"), [("bfloat16", CHECKED), ("tf32", SIMULATED)])
def test_walks_on_tensor_cores(name, target):
    gpu_checks.narrow_attention(forms.fused_padded, name, target)


@slow
def test_strips_on_tensor_cores():
    gpu_checks.narrow_strips(CHECKED)


@slow
def test_a_tile_that_spans_two_ranges(monkeypatch):
    monkeypatch.setattr(walks, "choose_tile", lambda *_: WalkTile(256, 128, 32))
    gpu_checks.attention(forms.documents, SIMULATED)


def extremes(q, k, v, table, ids):
    """Rows that see nothing, rows that see only late keys, an infinite score and a NaN."""
    hidden = (distances(q, k) <= 20) | (distances(q, k) > 40)
    s = (300 * scores(q, k)).masked_fill(hidden, -math.inf)
    s = s.masked_fill((distances(q, k) == 30) & (ids[:, None, :, None] == 3), math.inf)
    s = s.masked_fill((distances(q, k) == 25) & (ids[:, None, :, None] == 0), math.nan)
    cleared = s.softmax(-1).masked_fill(hidden, 0)
    return torch.cat([s.softmax(-1) @ v, cleared @ v, s.logsumexp(-1, keepdim=True)], -1)


@slow
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_infinities_and_nan_come_out_as_in_torch(precision):
    arguments = [x.detach() for x in inputs(LENGTH)]
    with compiling(SIMULATED) as stages:
        got = through_pullback(extremes, SIMULATED, precision=precision)(*arguments)
    torch.testing.assert_close(got, extremes(*arguments), equal_nan=True)
    assert len(stages.having("walk")) == (3 if precision == "exact" else 2)


@slow
def test_dropout_drops_the_same_weights_in_every_walk():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    def seeded(*arguments):
        torch.manual_seed(0)
        return through_pullback(attend, SIMULATED)(*arguments)

    q, k, v, *_ = inputs(97, batch=1)
    with compiling(SIMULATED, cache_bytes=1 << 10):
        # With the identity for values, the result is the weights.
        kept = seeded(q, k, torch.eye(97, dtype=q.dtype).expand(1, HEADS, -1, -1)) != 0
    with compiling(SIMULATED, cache_bytes=1 << 10) as stages:
        got = derivatives(seeded, [q, k, v])
    expected = derivatives(lambda q, k, v: (scores(q, k).softmax(-1) * kept / 0.75) @ v, [q, k, v])
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-8)
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    assert len(stages.having("walk")) == 4 and stages.largest() < 97**2


@slow
@pytest.mark.parametrize("walks", [True, False], ids=["walks", "strips"])
def test_a_step_that_was_traced_short_runs_at_any_length(walks):
    with compiling(SIMULATED, walks, cache_bytes=1 << 16) as stages:
        model, axes = Layer(forms.fused_padded), forms.ANY_LENGTH
        twins = Twins(model, F.mse_loss, batch_of(9), target=SIMULATED, dynamic_axes=axes)
        for length, batch in [(9, 2), (1, 1), (64, 3), (150, 2)]:
            twins.check_step(*batch_of(length, batch))
    assert stages.largest(batch=1, length=16384) <= 16384 * HEADS * (3 * WIDTH if walks else 128)


@slow
def test_a_private_step_clips_each_examples_gradient():
    with compiling(SIMULATED) as stages:
        model = Layer(forms.fused_causal)
        model.table.requires_grad_(False)
        check_private_step(model, F.mse_loss, batch_of(LENGTH, 2), SIMULATED)
    assert stages.having("walk")


@slow
@pytest.mark.parametrize("walks", [True, False], ids=["walks", "strips"])
def test_a_head_never_holds_all_its_logits(walks):
    gpu_checks.logits(SIMULATED, walks)


@slow
def test_a_deformable_convolution_never_holds_all_its_columns():
    gpu_checks.deformable(SIMULATED)
