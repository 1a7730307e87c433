"""A saved step's accumulate, evaluate and predict, loaded in Python and in C."""

import contextlib
import copy
import dataclasses
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from c_library import ARGUMENT, DATA, OK, UNSUPPORTED, Library
from compilations import compilations
from eager_training import Formula, assert_close, assert_same, eager_step, normal, sgd, weight
from private_training import clipped_sum, each_gradient, flat
from torch import nn
from torch.nn.functional import cross_entropy, dropout, mse_loss

import pullback as pb
from pullback.backends.runtime.bundle import read_bundle, read_sections


class InPython:
    def __init__(self, step, folder, **options):
        step.save(folder / "step.pbk", "cpu", **options)
        self.path, self.loaded = folder / "step.pbk", pb.load(folder / "step.pbk")
        self.discard, self.load_state_dict = self.loaded.discard, self.loaded.load_state_dict

    def step(self, x, y, entry_point="run"):
        return self.loaded.entry_point(entry_point)(x.numpy(), y.numpy()).item()

    def predict(self, x, *shape):
        return self.loaded.predict(x.numpy())

    def saved(self):
        self.loaded.save(self.path)
        return {name: torch.tensor(x) for name, x in read_bundle(self.path).state.items()}

    def refuses(self, error, status, message):
        return pytest.raises(error, match=message)


class InC(Library):
    def __init__(self, step, folder, **options):
        step.emit_c(folder, target="cpu", **options)
        super().__init__(folder)
        assert self.open(16) == OK

    def apply(self, *arguments):
        self.status = super().apply(*arguments)
        return self.status

    def saved(self):
        assert self.apply("save", bytes(self.folder / "saved")) == OK, self.message
        return safetensors.torch.load_file(self.folder / "saved")

    def load_state_dict(self, state):
        safetensors.torch.save_file(state, self.folder / "given")
        assert self.load("given") == OK, self.message

    @contextlib.contextmanager
    def refuses(self, error, status, message):
        with pytest.raises(AssertionError, match=message):
            yield
        assert self.status == status


in_both = pytest.mark.parametrize("load", [InPython, InC])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def step_of(model, loss_fn, example, make_optimizer=sgd, **options):
    """On `reference`, so that nothing is compiled before it is saved."""
    optimizer = make_optimizer(model.double())
    return pb.train_step(model, loss_fn, optimizer, example, target="reference", **options)


def labelled(rows, width=20):
    return normal(rows, width), torch.randint(3, (rows,))


def joined(*batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def assert_state(saved, model):
    state = saved.saved()
    assert_close({key: state[key] for key in model.state_dict()}, dict(model.state_dict()))


@in_both
def test_all_entry_points_follow_eager_torch_over_one_set_of_weights(load, tmp_path):
    model = nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 3)).double()
    loss_fn = nn.CrossEntropyLoss(normal(3).abs())
    saved, optimizer = load(step_of(model, loss_fn, labelled(4)), tmp_path), sgd(model)
    for sizes in [(3,), (5, 1, 16), (2, 2), (4,)]:
        *parts, last = batches = [labelled(n) for n in sizes]
        for x, y in parts:
            assert_close(saved.step(x, y, "accumulate"), loss_fn(model(x), y).item())
            assert_close(saved.step(x, y, "evaluate"), loss_fn(model(x), y).item())
        with saved.refuses(pb.OutOfRangeError, DATA, "got 3 at"):
            saved.step(last[0], torch.full_like(last[1], 3))
        whole = joined(*batches)
        assert_close(saved.step(*last), eager_step(model, loss_fn, optimizer, whole).item())
        assert_close(saved.predict(last[0], 3), model(last[0]).detach().numpy())
    assert_state(saved, model)

    saved.step(*labelled(2), "accumulate")
    with saved.refuses(pb.ArgumentError, ARGUMENT, "to save between steps, got micro-batches"):
        saved.saved()
    with saved.refuses(pb.ArgumentError, ARGUMENT, "between steps"):
        saved.load_state_dict(model.state_dict())
    assert [saved.discard(), saved.discard()] == [1, 0]
    nn.init.normal_(model[0].weight)
    saved.load_state_dict(model.state_dict())
    assert_close(saved.predict(last[0], 3), model(last[0]).detach().numpy())
    assert_close(saved.step(*last), eager_step(model, loss_fn, optimizer, last).item())
    if load is InC:
        saved.find("0.weight", float)[:] *= 2
        model[0].weight.data *= 2
        assert_close(saved.step(*last, "evaluate"), loss_fn(model(last[0]), last[1]).item())
        assert_close(saved.predict(last[0], 3), model(last[0]).detach().numpy())
        saved.close()
        return
    details = [stage.code.details for stage in read_bundle(saved.path).stages.values()]
    assert [x["preparation"] for x in details] == [None, None, None, 0, 0]
    assert list(read_sections(saved.path)[1]) == ["code", "state"]


@pytest.mark.slow
@in_both
def test_eval_mode_has_no_dropout_uses_running_statistics_and_changes_nothing(load, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 3), nn.Dropout().eval())
    saved = load(step_of(model, cross_entropy, labelled(4)), tmp_path)
    assert [x.training for x in model] == [True, True, True, False]
    for _ in range(2):
        saved.step(*labelled(8))
        state, (x, y) = saved.saved(), labelled(1)
        model.eval().load_state_dict({key: state[key] for key in model.state_dict()})
        assert_close(saved.predict(x, 3), model(x).detach().numpy())
        assert_close(saved.step(x, y, "evaluate"), cross_entropy(model(x), y).item())
        assert_same(saved.saved(), state)


@pytest.mark.slow
@in_both
def test_averaged_micro_batches_are_the_live_steps(load, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(20), nn.Linear(20, 3))
    adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
    options = {"micro_batches": "mean", "clip_grad_norm": 0.1}
    step = step_of(model, cross_entropy, labelled(4), adam, **options)
    saved = load(step, tmp_path, entry_points=["accumulate"])
    for _ in range(2):
        first, last = labelled(7), labelled(3)
        assert_close(saved.step(*first, "accumulate"), step.accumulate(*first).item())
        assert_close(saved.step(*last), step(*last).item())
    assert_state(saved, model)
    with saved.refuses(pb.UnsupportedError, UNSUPPORTED, "no predict: it was left out"):
        saved.predict(first[0], 3)


@pytest.mark.slow
@in_both
def test_private_micro_batches_add_up_and_a_failure_discards_them(load, tmp_path):
    model, plain = nn.Linear(20, 3), lambda model: torch.optim.SGD(model.parameters(), 1)
    step = step_of(model, cross_entropy, labelled(4), plain, privacy=pb.Privacy(0.5, 0, 10))
    saved, (x, y) = load(step, tmp_path), labelled(3)
    assert_close(saved.step(x, y, "evaluate"), cross_entropy(model(x), y).item())
    assert_close(saved.predict(x, 3), model(x).detach().numpy())
    saved.step(x, y, "accumulate")
    with saved.refuses(pb.OutOfRangeError, DATA, "discarded its micro-batches, 1 in all"):
        saved.step(x, y + 3)
    *parts, last = batches = [labelled(n) for n in (5, 0, 2, 0)]
    for part in parts:
        saved.step(*part, "accumulate")
    losses, rows = each_gradient(model, cross_entropy, joined(*batches))
    assert_close(saved.step(*last), losses.mean().item())
    state = saved.saved()
    moved = flat(model.parameters()) - flat([state["weight"], state["bias"]])
    assert_close(moved, clipped_sum(rows, 0.5) / 10)
    assert state["privacy/steps"] == 1


@pytest.mark.slow
def test_the_account_checks_the_size_of_all_micro_batches_together(tmp_path):
    privacy = pb.Privacy(1, 1, 100, sample_rate=0.01)
    step = step_of(nn.Linear(20, 3), cross_entropy, labelled(4), privacy=privacy)
    saved, rng = InPython(step, tmp_path, entry_points=["accumulate"]), np.random.default_rng(0)
    for _ in range(5):
        saved.step(*labelled(400), "accumulate")
        with pytest.raises(pb.ArgumentError, match="discarded"):
            saved.loaded(1, 2, 3)
        saved.step(*labelled(rng.poisson(90)), "accumulate")
        saved.step(*labelled(rng.poisson(10)))
    step.private_steps = 5
    assert saved.loaded.epsilon(1e-5) == step.epsilon(1e-5)
    saved.step(*labelled(300), "accumulate")
    saved.step(*labelled(100))
    with pytest.raises(pb.VerificationError, match="too large"):
        saved.loaded.epsilon(1e-5)


@pytest.mark.slow
def test_keywords_extras_nested_outputs_and_lengths(tmp_path):
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor
        more: dict

    class Model(nn.Linear):
        def forward(self, x, *, mask):
            logits = super().forward(x * mask[..., None]).sum(1)
            return Output(logits, {"best": logits.argmax(1), "cache": object()})

    def loss_fn(output, y):
        return cross_entropy(output.logits, y), {"hits": (output.more["best"] == y).sum()}

    def batch(rows, length):
        return normal(rows, length, 20), {"mask": normal(rows, length)}, labelled(rows)[1]

    model, axes = Model(20, 3), {name: {0: "batch", 1: "length"} for name in ("input_0", "mask")}
    loaded = InPython(step_of(model, loss_fn, batch(4, 5), dynamic_axes=axes), tmp_path).loaded
    assert loaded.entry_points == ("run", "accumulate", "evaluate", "predict")
    x, keywords, y = batch(2, 7)
    output, mask = model(x, **keywords), keywords["mask"].numpy()
    loss, extras = loss_fn(output, y)
    for got in loaded.predict(x, mask=mask), loaded.predict(x, {"mask": mask}):
        assert got["more"].pop("cache") is None
        more = {"best": output.more["best"].numpy()}
        assert_close(got, {"logits": output.logits.detach().numpy(), "more": more})
    outputs = loaded.entry_point("predict").run({"input_0": x, "mask": mask})
    assert list(outputs) == ["output.logits", "output.more.best"]
    for call in loaded.evaluate, loaded.accumulate, loaded:
        got = call(x, {"mask": mask}, y)
        assert_close((got[0].item(), got[1]["hits"].item()), (loss.item(), extras["hits"].item()))


@pytest.mark.slow
def test_the_whole_batch_must_take_the_way_that_was_traced(tmp_path):
    def forward(self, x):
        scale = 2 if x.shape[0] % 7 == 0 else 1
        return x * self.w * (scale if x.sum() < 100 else 3)

    model, ones = Formula(forward, w=weight(3)), torch.ones(20, 3, dtype=torch.float64)
    saved = InPython(step_of(model, mse_loss, (normal(4, 3), normal(4, 3))), tmp_path)
    before = saved.saved()
    for first, last, error in [(3, 4, pb.ShapeError), (20, 20, pb.UnsupportedError)]:
        saved.step(ones[:first], ones[:first], "accumulate")
        with pytest.raises(error, match="cannot join micro-batches"):
            saved.step(ones[:last], ones[:last])
        assert saved.discard() == 1
    saved.step(-99 * ones[:2], ones[:2], "accumulate")
    with pytest.raises(pb.BranchError):
        saved.step(99 * ones[:1], ones[:1])
    with pytest.raises(pb.BranchError):
        saved.predict(99 * ones)
    saved.discard()
    assert_same(saved.saved(), before)


@pytest.mark.slow
def test_draws_in_eval_mode_are_fresh_and_leave_no_trace(tmp_path):
    model = Formula(lambda self, x: dropout(x * self.w), w=weight(80))
    step = step_of(model, mse_loss, (normal(2, 80), normal(2, 80)))
    saved, x = InPython(step, tmp_path, entry_points=["predict"]), normal(1, 80)
    before = saved.saved()
    assert (saved.predict(x) != saved.predict(x)).any()
    assert_same(saved.saved(), before)


class Freezing(nn.BatchNorm1d):
    def train(self, mode=True):
        self.requires_grad_(mode)
        return super().train(mode)


@pytest.mark.parametrize("is_root_training", [True, False])
def test_a_checkpoint_after_validation_trains_as_the_latest_step_did(is_root_training, tmp_path):
    model = nn.Sequential(Freezing(20), nn.Linear(20, 3), nn.Dropout().eval())
    model.training = is_root_training
    step, batch = step_of(model, cross_entropy, labelled(4)), labelled(5)
    model.eval()
    saved = InPython(step, tmp_path, entry_points=["predict"])
    assert not any(x.training for x in model.modules()) and not model[0].weight.requires_grad
    assert_close(saved.predict(batch[0]), model(batch[0]).detach().numpy())
    model[0].train()
    assert_close(saved.step(*batch), eager_step(model, cross_entropy, sgd(model), batch).item())
    assert_state(saved, model)


@pytest.mark.slow
def test_a_first_save_takes_the_live_steps_program(tmp_path):
    model, batch = nn.Linear(20, 3).double(), labelled(4)
    step = pb.train_step(model, nn.CrossEntropyLoss(), sgd(model), batch)
    with compilations() as programs:
        step.save(tmp_path / "step.pbk", entry_points=[])
    assert not programs
    saved = pb.load(tmp_path / "step.pbk")
    for _ in range(2):
        assert_close(saved(*(x.numpy() for x in batch)).item(), step(*batch).item())


@pytest.mark.slow
def test_a_later_checkpoint_compiles_only_what_has_changed(tmp_path):
    model, loss_fn = nn.Linear(20, 3), nn.CrossEntropyLoss()
    step, batch = step_of(model, loss_fn, labelled(4)), labelled(5)
    InPython(step, tmp_path)
    for smoothing, count in [(0.0, 0), (0.25, 4)]:
        loss_fn.label_smoothing = smoothing
        step(*batch)
        with compilations() as programs:
            saved = InPython(step, tmp_path)
        assert sum(type(x.executable).__name__ == "NativeStage" for x in programs) == count
        assert_close(saved.predict(batch[0]), model(batch[0]).detach().numpy())
        assert_close(saved.step(*batch), step(*batch).item())
        assert_state(saved, model)


@pytest.mark.slow
def test_a_checkpoint_from_another_thread_takes_turns_with_the_steps(tmp_path):
    class Model(nn.Linear):
        def train(self, mode=True):
            if not mode:
                other.start()
                other.join(0.2)
                was_waiting.append(other.is_alive())
            return super().train(mode)

    step, was_waiting = step_of(Model(20, 3), cross_entropy, labelled(4)), []
    other = threading.Thread(target=step, args=labelled(4))
    step.save(tmp_path / "step.pbk", "cpu", entry_points=["predict"])
    other.join()
    assert was_waiting == [True]


@in_both
def test_tied_weights_load_as_in_torch_and_so_do_a_librarys_own(load, tmp_path):
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    model[1].weight = model[0].weight
    step, batch = step_of(model, cross_entropy, labelled(4)), labelled(5)
    saved = load(step, tmp_path, entry_points=[])
    own, before = saved.saved(), cross_entropy(model(batch[0]), batch[1]).item()
    state = {key: normal(*x.shape) for key, x in model.state_dict().items()}
    model.load_state_dict(state)
    saved.load_state_dict(state)
    assert_close(saved.step(*batch), step(*batch).item())
    saved.load_state_dict(own)
    assert_close(saved.step(*batch), before)


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data *= 0.5 if mode else 2
        return super().train(mode)


class Fusing(nn.Linear):
    def train(self, mode=True):
        self.fused = None if mode else 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return x @ (2 * self.weight if self.training else self.fused)


class Remembering(nn.Linear):
    def forward(self, x):
        if self.training:
            self.last = x.mean()
        return super().forward(x - self.last)


class OnlyTraining(nn.Linear):
    def forward(self, x):
        assert self.training, "not yet"
        return super().forward(x)


class Fixed(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(4, 3))


def dice(output, target):
    return -(output * target).sum() / (output.square() + target.square()).sum()


@pytest.mark.parametrize(
    ("kind", "loss_fn", "entry_point", "reason"),
    [
        (Merging, mse_loss, "predict", r"eval\(\) changes or computes with weight"),
        (Fusing, mse_loss, "predict", r"eval\(\) changes or computes with weight"),
        (Remembering, mse_loss, "evaluate", "reads .*last, which training changes"),
        (OnlyTraining, mse_loss, "predict", "not yet"),
        (Fixed, mse_loss, "accumulate", "no other number of examples than 4"),
        (nn.Linear, dice, "accumulate", "several passes"),
    ],
)
def test_what_a_model_cannot_give_is_refused_with_the_reason(
    kind, loss_fn, entry_point, reason, tmp_path
):
    model, batch = kind(3, 3), (normal(4, 3), normal(4, 3))
    step = step_of(model, loss_fn, batch)
    step(*batch)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pb.UnsupportedError, match=f"cannot save {entry_point}: .*{reason}"):
        step.save(tmp_path / "step.pbk", "cpu", entry_points=[entry_point])
    assert_same(model.state_dict(), before)
    assert model.training and not list(tmp_path.iterdir())


def test_an_unknown_entry_point_is_refused(tmp_path):
    step = step_of(nn.Linear(20, 3), cross_entropy, labelled(4))
    for wanted in ("predict", ["infer"]):
        with pytest.raises(pb.ArgumentError, match="expected a list among run, accumulate"):
            step.save(tmp_path / "step.pbk", "cpu", entry_points=wanted)
