import copy
import math

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, assert_close, assert_same, eager_step
from marks import slowly
from plain_tensor_train import full_tables, look_ups, pooled

import pullback as pb
from pullback.nn import OptimType, TableBatchedTTEmbeddingBag, TTEmbeddingBag

SHAPES = {
    "2 cores": (1, 50, 6, [3], [7, 8], [2, 3]),
    "3 cores, 3 tables": (3, 100, 12, [4, 5], [4, 5, 6], [2, 3, 2]),
    "4 cores": (1, 70, 7, [2, 3, 2], None, None),
    "hundreds of slices": (2, 2000, 16, [16, 20], [3, 301, 3], [2, 4, 2]),
    "high ranks": (1, 300, 32, [32, 32], [3, 33, 4], [4, 4, 2]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bag_of(name, **options):
    return TableBatchedTTEmbeddingBag(*SHAPES[name], **options).double()


@pytest.mark.parametrize("name", [*[*SHAPES][:3], *slowly(*[*SHAPES][3:])])
def test_results_and_dense_gradients(name):
    bag = bag_of(name, sparse=False)
    cores = list(bag.tt_cores)
    with compilations() as programs:
        for bags in (5, 0, 1, 300):
            batch = look_ups(bags * bag.num_tables, bag.num_embeddings)
            y, expected = bag(*batch), pooled(full_tables(cores, bag), *batch)
            grad = torch.randn_like(y)
            assert_close(*((x, torch.autograd.grad(x, cores, grad)) for x in (y, expected)))
    assert len(programs) <= 3
    assert_close(bag.full_weight(), full_tables(cores, bag).squeeze(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        *((name, OptimType.SGD) for name in SHAPES),
        ("3 cores, 3 tables", OptimType.EXACT_ADAGRAD),
        ("2 cores", OptimType.EXACT_ROWWISE_ADAGRAD),
    ],
)
def test_updates_within_backward(name, optimizer):
    bag = bag_of(name, optimizer=optimizer, learning_rate=0.01, eps=1e-3)
    cores = [core.detach().clone().requires_grad_() for core in bag.tt_cores]
    is_sgd = optimizer is OptimType.SGD
    plain = torch.optim.SGD(cores, 0.01) if is_sgd else torch.optim.Adagrad(cores, 0.01, eps=1e-3)
    for lr in (0.01, 0.003):
        bag.set_learning_rate(lr)
        plain.param_groups[0]["lr"] = lr
        batch = look_ups(40 * bag.num_tables, bag.num_embeddings)
        twin = copy.deepcopy(bag)
        for module in (bag, twin):
            module(*batch).sin().sum().backward()
        eager_step(
            lambda *x: pooled(full_tables(cores, bag), *x),
            lambda y, _: y.sin().sum(),
            plain,
            (*batch, None),
        )
        assert_close([x.detach() for x in bag.tt_cores], [x.detach() for x in cores])
        assert_same(bag.state_dict(), twin.state_dict())
    assert all(core.grad is None for core in bag.tt_cores)


def test_a_later_backward_pass_takes_its_gradients_at_the_updated_cores():
    bag = bag_of("high ranks", learning_rate=0.01)
    cores = [core.detach().clone().requires_grad_() for core in bag.tt_cores]
    batches = [look_ups(20, bag.num_embeddings) for _ in range(2)]
    for batch, y in [(batch, bag(*batch)) for batch in batches]:
        y.backward(grad := torch.randn_like(y))
        grads = torch.autograd.grad(pooled(full_tables(cores, bag), *batch), cores, grad)
        cores = [core - 0.01 * g for core, g in zip(cores, grads, strict=True)]
        assert_close([x.detach() for x in bag.tt_cores], [x.detach() for x in cores])


def test_a_write_through_data_between_the_passes_counts():
    bag, batch = bag_of("high ranks", learning_rate=0.01), look_ups(20, 300)
    y = bag(*batch)
    bag.tt_cores[1].data.mul_(2)
    cores = [core.detach().clone().requires_grad_() for core in bag.tt_cores]
    y.backward(grad := torch.randn_like(y))
    grads = torch.autograd.grad(pooled(full_tables(cores, bag), *batch), cores, grad)
    expected = [core.detach() - 0.01 * g for core, g in zip(cores, grads, strict=True)]
    assert_close([x.detach() for x in bag.tt_cores], expected)


def test_cores_that_are_converted_between_the_passes_or_made_for_inference():
    bag, batch = bag_of("high ranks").float(), look_ups(20, 300)
    twin = copy.deepcopy(bag).double()
    y, expected = bag(*batch), twin(*batch)
    bag.double()
    y.sum().backward()
    expected.sum().backward()
    assert_close(bag.state_dict(), twin.state_dict())
    with torch.inference_mode():
        frozen = copy.deepcopy(twin).requires_grad_(False)
    assert_same(frozen(*batch), twin(*batch).detach())


def test_half_precision_is_rounded_only_at_the_end():
    narrow = bag_of("high ranks").bfloat16()
    wide, batch = copy.deepcopy(narrow).float(), look_ups(20, narrow.num_embeddings)
    grad = torch.randn(1, 20, narrow.embedding_dim).bfloat16()
    narrow(*batch).backward(grad)
    wide(*batch).backward(grad.float())
    assert_same(list(narrow.tt_cores), [core.bfloat16() for core in wide.tt_cores])


@pytest.mark.parametrize("name", ["hundreds of slices", "high ranks"])
def test_the_bits_do_not_depend_on_the_thread_count(name):
    original = TableBatchedTTEmbeddingBag(*SHAPES[name])
    batch, usual, states = look_ups(4000, original.num_embeddings), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            (y := (bag := copy.deepcopy(original))(*batch)).square().mean().backward()
            states.append([y, *bag.tt_cores])
    finally:
        torch.set_num_threads(usual)
    assert_same(states[1:], states[:1] * 2)


@pytest.mark.parametrize("sparse", [False, True])
def test_mean_pooling_and_weights(sparse):
    bag = bag_of("2 cores", sparse=sparse, mode="mean")
    indices, offsets = look_ups(9, 50)
    weights = torch.rand(len(indices), dtype=torch.float64, requires_grad=True)
    expected = pooled(
        full_tables([x.detach().clone() for x in bag.tt_cores], bag),
        indices,
        offsets,
        "mean",
        weights,
    )
    y = bag(indices.int(), offsets.int(), per_sample_weights=weights)
    assert_close(*((x, torch.autograd.grad(x.sin().sum(), weights)) for x in (y, expected)))


def test_rows_of_indices_are_bags_and_a_frozen_core_stays():
    bag, indices = bag_of("2 cores"), torch.randint(50, (4, 3))
    assert_same(bag(indices), bag(indices.flatten(), torch.arange(5) * 3))
    before = [core.detach().clone() for core in bag.tt_cores]
    bag.tt_cores[0].requires_grad_(False)
    bag(indices).sum().backward()
    assert [torch.equal(*pair) for pair in zip(bag.tt_cores, before, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("indices", "offsets", "error", "message"),
    [
        ([1, 50, 2], [0, 3], IndexError, r"index in \[0, 50\), got 50 at position \[1\]"),
        ([1, 2, -1], [0, 3], IndexError, r"got -1 at position \[2\]"),
        ([1, 2, 3], [1, 3], IndexError, r"offsets that rise from 0.*got 1 at position \[0\]"),
        ([1, 2, 3], [0, 2, 1, 3], IndexError, r"got 1 at position \[2\]"),
        ([1, 2, 3], [0, 2], IndexError, r"got 2 at position \[1\], with look_ups = 3"),
        ([1, 2, 3], [0, 4, 3], IndexError, r"got 4 at position \[1\]"),
        ([1.0], [0, 1], TypeError, "indices: expected a tensor of integers"),
        ([[1]], [0, 1], ValueError, r"expected indices \[look-ups\] with offsets"),
        ([1], [[0, 1]], ValueError, r"expected 1·B \+ 1 of them"),
    ],
)
def test_bad_look_ups_change_nothing(indices, offsets, error, message):
    bag = TTEmbeddingBag(*SHAPES["2 cores"][1:])
    before = copy.deepcopy(bag.state_dict())
    with pytest.raises(error, match=message):
        bag(torch.tensor(indices), torch.tensor(offsets))
    assert_same(bag.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tt_ranks": [2] * 4}, "expected 1 to 3 ranks"),
        ({"tt_ranks": [0]}, "tt_ranks: expected positive integers"),
        ({"tt_p_shapes": [7, 7]}, "product reaches 50"),
        ({"tt_q_shapes": [2, 2]}, "with the product 6"),
        ({"optimizer": OptimType.ADAM}, "pass sparse=False"),
        ({"weight_dist": "xavier"}, "weight_dist: expected one of"),
        ({"cache_size": 9, "hashtbl_size": 8}, "at least cache_size=9"),
        ({"mode": "max"}, "expected 'sum' or 'mean'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pb.PullbackError, match=message):
        TTEmbeddingBag(50, 6, **{"tt_ranks": [3]} | options)


@pytest.mark.parametrize(
    ("rows", "columns", "p", "q"),
    [
        (11_000_000, 64, [222, 223, 223], [4, 4, 4]),
        (27, 17, [3, 3, 3], [1, 1, 17]),
        (1, 12, [1, 1, 1], [2, 2, 3]),
    ],
)
def test_automatic_shapes(rows, columns, p, q):
    bag = TTEmbeddingBag(rows, columns, [2, 2], use_cache=False)
    assert (bag.tt_p_shapes, bag.tt_q_shapes) == (p, q)


def test_initializers():
    def entries(name):
        bag = TTEmbeddingBag(8000, 64, [16, 16], weight_dist=name, use_cache=False)
        return bag, torch.cat([core.detach().flatten() for core in bag.tt_cores])

    for name, top in ("uniform", (2 / 8064 / 256) ** (1 / 6)), ("naive-uniform", 8000**-0.5):
        x = entries(name)[1] / top
        assert 0 <= x.min() < 0.01 and 0.99 < x.max() <= 1 and abs(x.mean() - 0.5) < 0.01
    assert abs(entries("normal")[1].std() * 8000**0.5 - 1) < 0.02
    x = entries("approx-normal")[1] * 24000 ** (1 / 6)
    # E|x| in the tails is φ(2) / (1 − Φ(2)).
    assert 1.9999 < x.abs().min() < 2.01 and abs(x.abs().mean() - 2.373) < 0.01 > abs(x.mean()) / 5
    table = entries("approx-uniform")[0].full_weight().detach() * 8000**0.5
    shares = table.histc(4, -1.0001, 1.0001) / table.numel()
    assert math.isclose(shares.sum(), 1, rel_tol=1e-6) and (shares - 0.25).abs().max() < 0.03


def test_from_pretrained():
    source = TTEmbeddingBag(120, 12, [2, 3], [4, 5, 6], [2, 3, 2]).double()
    table, shapes = (
        source.full_weight().detach(),
        {"tt_p_shapes": [4, 5, 6], "tt_q_shapes": [2, 3, 2]},
    )
    exact = TTEmbeddingBag.from_pretrained(table, [9, 3], **shapes)
    assert exact.reconstruction_error < 1e-12
    assert_close(exact.full_weight(), table)
    rough = TTEmbeddingBag.from_pretrained(table[:111], [1, 2], **shapes)
    error = (full_tables(list(rough.tt_cores), rough)[0, :111] - table[:111]).norm() / table[
        :111
    ].norm()
    assert 0.1 < rough.reconstruction_error == pytest.approx(error.item())


def recommender(**options):
    def forward(m, indices, offsets):
        return m.top(m.bag(indices, offsets).tanh())

    bag = TTEmbeddingBag(*SHAPES["3 cores, 3 tables"][1:], **options)
    return Formula(forward, bag=bag, top=torch.nn.Linear(12, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sparse": False, "use_cache": False},
        {"optimizer": OptimType.EXACT_ADAGRAD, "eps": 1e-3},
        {"hashtbl_size": 40},
    ],
    ids=["dense", "adagrad", "hashed"],
)
def test_within_a_training_step(options):
    def batch(bags):
        return *look_ups(bags, 100), torch.randn(bags, 2, dtype=torch.float64)

    models = [recommender(**options).double()]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05, momentum=0.9) for m in models]
    step = pb.train_step(models[0], F.mse_loss, optimizers[0], batch(8))
    for bags, lr in (8, 0.1), (13, 0.1), (5, 0.02):
        for model in models:
            model.bag.set_learning_rate(lr)
            model.bag.cache_populate()
        data = batch(bags)
        with compilations() as programs:
            loss = step(*data)
        assert not programs
        assert_close(loss, eager_step(models[1], F.mse_loss, optimizers[1], data))
        assert_close(*(model.state_dict() for model in models))


def test_a_step_that_trains_nothing_but_the_bag_and_what_it_rules_out():
    bag = bag_of("2 cores")
    twin, data = copy.deepcopy(bag), (*look_ups(4, 50), torch.randn(1, 4, 6, dtype=torch.float64))
    step = pb.train_step(bag, F.mse_loss, torch.optim.SGD(bag.parameters(), lr=9), data)
    step(*data)
    F.mse_loss(twin(*data[:2]), data[2]).backward()
    assert_close(bag.state_dict(), twin.state_dict())
    with pytest.raises(pb.UnsupportedError, match="sparse=False"):
        step.accumulate(*data)
    with pytest.raises(pb.UnsupportedError, match="a private step cannot hold model"):
        pb.train_step(bag, F.mse_loss, torch.optim.SGD(bag.parameters()), data, pb.Privacy(1, 1))


@pytest.mark.slow
def test_an_export_has_dense_gradients(tmp_path):
    model, data = recommender(), (*look_ups(8, 100), torch.randn(8, 2))
    model.bag.update_cache(data[0][:9])
    model.bag.cache_populate()
    pb.export_gradient(model, F.mse_loss, data, tmp_path / "g.onnx")
    data = (*look_ups(5, 100), torch.randn(5, 2))
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    _, *found = session.run(
        None, {x.name: y.numpy() for x, y in zip(session.get_inputs(), data, strict=True)}
    )
    model.bag.sparse = False
    expected = torch.autograd.grad(F.mse_loss(model(*data[:2]), data[2]), list(model.parameters()))
    torch.testing.assert_close(tuple(map(torch.from_numpy, found)), expected)
