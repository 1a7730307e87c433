"""Models whose tensors are on `cuda`, from the trace to the driver's calls, with default settings.

torch's side and the driver's are both stand-ins, and the kernels run in the simulator.
"""

import copy

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, assert_close, eager_step, moved, normal, state_of
from private_training import check_private_step
from stand_in_gpu import stand_in_gpu
from torch import nn

import pullback as pb


@pytest.fixture(autouse=True)
def cuda(gpu):
    torch.manual_seed(0)
    gpu.is_blocking = True  # torch's side reads the memory without asking the driver
    with stand_in_gpu(lambda storage: gpu.adopt(storage, storage.data_ptr(), storage.nbytes())):
        yield


def batch(count=4):
    return normal(count, 3), normal(count, 2)


def on_cuda(tensors):
    return moved(tensors, "cuda")


def twins(make_optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), model=None):
    """A model on the GPU with its optimizer, and the same on the CPU."""
    eager = (model or nn.Linear(3, 2)).double()
    ours = copy.deepcopy(eager).cuda()
    return [(side, make_optimizer(side.parameters())) for side in (ours, eager)]


def check_step(step, sides, data, given):
    loss = step(*given)
    assert loss.is_cuda
    assert_close(loss.cpu(), eager_step(sides[1][0], F.mse_loss, sides[1][1], data))
    assert_close(*(state_of(*side) for side in sides))


def test_a_step_follows_its_model_to_the_gpu(gpu, tmp_path):
    sides = (model, optimizer), _ = twins()
    step = pb.train_step(model, F.mse_loss, optimizer, on_cuda(batch()))
    for data in map(batch, (4, 4, 7)):
        check_step(step, sides, data, on_cuda(data))
    assert "CUDA for sm_86" in step.explain()
    with pytest.raises(pb.PullbackError, match=r"(?s)cpu.*cuda|cuda.*cpu"):
        step(*batch())

    step.save(tmp_path / "step.pbk")
    expected = F.mse_loss(sides[1][0](data[0]), data[1]).item()
    gpu.take()
    assert pb.load(tmp_path / "step.pbk")(*(x.numpy() for x in data)) == pytest.approx(expected)
    assert gpu.take("cuLaunchKernel")

    model.cpu()
    assert step(*data).item() == pytest.approx(expected)
    assert gpu.take("cuLaunchKernel", "cuGraphLaunch") == []


@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_adam_counts_its_steps_where_torch_does(option):
    (model, _), eager = twins(torch.optim.Adam)
    optimizer = torch.optim.Adam(model.parameters(), **{option: True})
    step = pb.train_step(model, F.mse_loss, optimizer, on_cuda(batch()))
    for data in map(batch, (4, 5)):
        check_step(step, [(model, optimizer), eager], data, on_cuda(data))
    assert optimizer.state[model.weight]["step"].is_cuda == (option != "foreach")


def test_micro_batches_and_privacy():
    sides = (model, optimizer), _ = twins()
    step, data = pb.train_step(model, F.mse_loss, optimizer, on_cuda(batch())), batch(6)
    step.accumulate(*on_cuda([x[:2] for x in data]))
    check_step(step, sides, data, on_cuda([x[2:] for x in data]))

    check_private_step(sides[1][0], F.mse_loss, data, target=None, device="cuda")


def test_a_model_may_move_its_batch_and_its_constants_there():
    scale = normal(2)

    def forward(m, x):
        x = x.to(m.layer.weight.device)
        return (m.layer(x) * scale.to(x.device))[:, torch.tensor([1, 0])].cpu()

    sides = (model, optimizer), _ = twins(model=Formula(forward, layer=nn.Linear(3, 2)))
    step = pb.train_step(model, F.mse_loss, optimizer, batch())
    for data in map(batch, (4, 5)):
        scale.mul_(2)
        check_step(step, sides, data, data)


def test_torch_compile_leaves_each_result_on_its_device():
    def function(x, y):
        moved = x.to(y.device)
        return (moved * y).cpu(), moved + 1

    x, y = normal(4, 3), normal(4, 3)
    product, shifted = torch.compile(function, backend="pullback", fullgraph=True)(x, y.cuda())
    assert product.is_cpu and shifted.is_cuda
    assert_close((product, shifted.cpu()), function(x, y))


def test_a_layer_and_its_gradients_stay_on_the_gpu():
    x, weight, grad = normal(2, 2, 4, 4), normal(3, 2, 3, 3), normal(2, 3, 2, 2)
    y = pb.nn.functional.conv2d(*(v.cuda().requires_grad_() for v in (x, weight)))
    with torch.no_grad():
        *_, dx, dw = y.grad_fn.apply(grad.cuda())
    assert y.is_cuda and dx.is_cuda and dw.is_cuda
    expected, pull_back = torch.func.vjp(F.conv2d, x, weight)
    assert_close([v.detach().cpu() for v in (y, dx, dw)], [expected, *pull_back(grad)])


def test_a_full_gpu_raises_the_same_error_whoever_allocates(gpu, monkeypatch):
    sides = (model, optimizer), _ = twins()
    step, data = pb.train_step(model, F.mse_loss, optimizer, on_cuda(batch())), batch()
    given = on_cuda(data)

    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    for use in (lambda: step(*given), lambda: pb.compile(pb.ops.exp)(given[0])):
        with monkeypatch.context() as patch:
            patch.setattr(gpu, "adopt", full)
            with pytest.raises(pb.OutOfMemoryError) as caught:
                use()
        assert isinstance(caught.value, torch.OutOfMemoryError)
    check_step(step, sides, data, given)


def test_a_model_on_the_gpu_is_exported(tmp_path):
    (model, _), (eager, _) = twins(model=nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    (x, y), path = batch(), tmp_path / "step.onnx"
    pb.export_gradient(model, F.mse_loss, on_cuda((x, y)), tmp_path / "grad.onnx")
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1).cuda(), capturable=True)
    pb.export_step(model, F.mse_loss, optimizer, on_cuda((x, y)), path)
    fed = {"input": x.numpy(), "target": y.numpy()}
    (loss,) = onnxruntime.InferenceSession(path).run(["loss"], fed)
    assert loss == pytest.approx(F.mse_loss(eager(x), y).item())
