"""The launcher's calls to the driver, and their results, against a recording stand-in."""

import gc
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from differences import program_for
from eager_training import Formula, Twins, assert_close, eager_step, normal
from recording_driver import OUT_OF_MEMORY
from torch import nn

import pullback as pb
from pullback import ir, ops
from pullback.backends import backend_for
from pullback.backends.cuda import CudaBackend, driver, launcher, nvrtc, queue
from pullback.backends.cuda.language import NVIDIA
from pullback.backends.gpu.schedule import tensor_cores
from pullback.backends.runtime.bundle import read_bundle
from pullback.compiler.driver import compile_graph
from pullback.conformance import CHECKS
from pullback.ir.stage import Options

TARGET = "cuda:sm_80"
COPIES = ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamSynchronize")
LAUNCHES = ("cuLaunchKernel", "cuGraphLaunch")
N = ir.named("n")


def descent(weight, x):
    """Several kernels, of which only the first and the last read the batch."""
    y = ops.softmax(x @ weight * np.linspace(1, 2, 9), 1)
    return weight - 0.1 * (x.T @ y), (y * y).sum()


class Descent:
    """A step on device memory, and the same in numpy."""

    def __init__(self, gpu, ordinal=0):
        types = {"weight": (12, 9), "x": (N, 12)}
        graph = ir.trace(descent, {k: ir.TensorType(v, np.dtype(float)) for k, v in types.items()})
        self.program, self.oracle = (
            compile_graph(graph, target, updates={0: 0}) for target in (TARGET, "reference")
        )
        self.gpu, self.ordinal, self.rng = gpu, ordinal, np.random.default_rng(0)
        self.expected = self.rng.random((12, 9))
        self.weight = gpu.to_device(self.expected, ordinal)
        self.losses = []

    def __call__(self, rows=5):
        x, loss = (self.gpu.to_device(v, self.ordinal) for v in (self.rng.random((rows, 12)), 0.0))
        self.program.launch([v.ctypes.data for v in (self.weight, x, loss)], {"n": rows})
        self.losses.append((loss, *self.oracle(self.expected, x)))

    def check(self):
        self.gpu.finish()
        np.testing.assert_allclose(self.weight, self.expected, rtol=1e-12)
        np.testing.assert_allclose(*np.transpose(self.losses), rtol=1e-12)


def names(calls):
    return [call[0].removesuffix("_v2") for call in calls]


def test_device_tensors_are_neither_copied_nor_waited_for(gpu):
    step = Descent(gpu)
    step()
    assert names(gpu.take(*COPIES)) == ["cuMemcpyHtoDAsync"]  # constants
    for _ in range(3):
        step()
    assert gpu.take(*COPIES, "cuMemAlloc", "cuModuleLoadData") == []
    assert not np.allclose(step.weight, step.expected), "the stream has not run yet"
    step.check()


def test_a_repeated_step_is_one_graph_launch(gpu):
    step = Descent(gpu)
    step()
    kernels = len(gpu.take(*LAUNCHES))
    step()
    built = names(gpu.take("cuGraphAddKernelNode", *LAUNCHES))
    assert built == ["cuGraphAddKernelNode"] * kernels + ["cuGraphLaunch"]
    step()
    *patches, last = names(gpu.take("cuGraphExecKernelNodeSetParams", "cuGraphCreate", *LAUNCHES))
    assert (set(patches), last) == ({"cuGraphExecKernelNodeSetParams"}, "cuGraphLaunch")
    assert len(patches) < kernels
    step.check()


def test_graphs_survive_other_sizes_and_a_growing_workspace(gpu):
    step = Descent(gpu)
    for rows in (5, 5, 5, 300, 5, 0, 300, 300, 0, 0, 5):
        step(rows)
    assert len(gpu.take("cuMemFree")) == 1
    step.check()


def test_work_goes_to_the_current_stream_of_the_tensors_device(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    streams = {1: 0x5000}
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda ordinal: SimpleNamespace(cuda_stream=streams[ordinal])
    )
    step = Descent(gpu, ordinal=1)
    step()
    assert {call[-3] for call in gpu.take("cuLaunchKernel")} == {0x5000}
    streams[1] = 0x6000
    step()
    step()
    *allocations, launch = gpu.take("cuMemAlloc", "cuGraphLaunch")
    assert (len(allocations), launch[-1]) == (2, 0x6000), "streams share no memory"
    step.check()


def test_a_training_step_in_host_memory_takes_one_copy_each_way(gpu):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 12), nn.Tanh(), nn.Linear(12, 3))
    batches = [(normal(6, 9), torch.randint(3, (6,))) for _ in range(3)]
    twins = Twins(model, nn.functional.cross_entropy, batches[0], target=TARGET)
    for batch in batches:
        gpu.take()
        twins.check_step(*batch)
    assert names(gpu.take(*COPIES, *LAUNCHES)) == [COPIES[0], "cuGraphLaunch", *COPIES[1:]]


@pytest.mark.parametrize("name", [name for name in CHECKS if name.startswith("call/")])
def test_the_contract_of_a_call(gpu, name):
    CHECKS[name](TARGET)


def test_sizes_drawn_at_random_rebuild_no_graph(gpu, monkeypatch):
    monkeypatch.setattr(queue, "MOST_GRAPHS", 3)
    step, sizes = Descent(gpu), np.random.default_rng(0).poisson(40, 60).tolist()
    for rows in (max(sizes), *sizes):
        step(rows)
    made = names(gpu.take("cuGraphCreate", "cuGraphDestroy", "cuCtxSynchronize"))
    assert made == ["cuGraphCreate"] * 3
    for _ in range(3):
        step(7)
    settled = names(gpu.take("cuGraphCreate", "cuGraphDestroy", "cuGraphLaunch"))
    assert settled == ["cuGraphDestroy", "cuGraphCreate", "cuGraphLaunch"]
    step.check()


def test_a_stage_that_is_dropped_frees_its_graph_its_constants_and_its_workspace(gpu):
    step = Descent(gpu)
    step()
    step()
    gpu.take()
    del step
    gc.collect()
    freed = ["cuGraphDestroy", "cuGraphExecDestroy", "cuMemFree", "cuMemFree"]
    assert sorted(names(gpu.take(*freed))) == freed


def test_torch_lends_the_working_memory_and_gets_back_what_no_stage_needs(gpu, monkeypatch):
    lent = {}

    def allocate(length, device, stream):
        if length > 1 << 20:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        address = gpu.to_device(np.full(length, 0xFF, np.uint8), device).ctypes.data
        lent[address] = length
        return address

    allocator = {"caching_allocator_alloc": allocate, "caching_allocator_delete": lent.pop}
    for name, function in {"is_available": lambda: True, "init": bool, **allocator}.items():
        monkeypatch.setattr(torch.cuda, name, function)
    small, large = Descent(gpu), Descent(gpu)
    small(5)
    needed = sum(lent.values())
    large(500)
    small(5)
    assert len(lent) == 3, "the constants of each, and one workspace"
    with pytest.raises(pb.OutOfMemoryError, match=r"cuda:0 can give, got a need for [\d,]+ bytes"):
        large(50_000)
    large(500)
    large.check()
    del large
    gc.collect()
    small(5)
    small.check()
    assert sum(lent.values()) == needed
    assert gpu.take("cuMemAlloc", "cuCtxSynchronize") == []


def test_a_copy_keeps_its_source_until_the_stream_has_read_it(gpu):
    types = [ir.TensorType((64,), np.dtype(float))] * 2
    program, total = program_for(ops.add, types, TARGET), gpu.to_device(np.zeros(64))
    for number in range(1, 5):
        new, term = gpu.to_device(np.zeros(64)), np.full(64, float(number))
        program.launch([x.ctypes.data for x in (total, term, new)], {})
        total = new
    assert gpu.take("cuStreamSynchronize", "cuEventDestroy") == []
    gpu.finish()
    np.testing.assert_array_equal(total, 10)
    program(term, term)
    assert len(gpu.take("cuEventDestroy")) == 4


def test_addresses_that_come_back_on_another_gpu_are_followed(gpu):
    program = program_for(ops.exp, [ir.TensorType((3,), np.dtype(float))], TARGET)
    x, y = np.ones(3), np.zeros(3)
    for ordinal in (0, 1):
        for array in (x, y):
            gpu.adopt(array, array.ctypes.data, array.nbytes, ordinal)
        x += 1
        program.launch([x.ctypes.data, y.ctypes.data], {})
        gpu.finish()
        np.testing.assert_allclose(y, np.exp(x))


def test_the_architecture_is_that_of_the_gpu_and_asking_makes_no_context(gpu):
    assert CudaBackend().architecture == "sm_86"
    assert gpu.take("cuDevicePrimaryCtxRetain") == []


def test_a_driver_older_than_nvrtc_is_refused_with_both_versions(gpu, monkeypatch, tmp_path):
    pb.compile(ops.exp, target=TARGET).save(tmp_path / "f.pbk", np.ones(3))
    gpu.version = 11_080
    del gpu.cuGraphAddKernelNode_v2  # It came with CUDA 12.
    old = driver.Driver(gpu)
    monkeypatch.setattr(driver, "load", lambda: old)
    versions = r"NVRTC {}\.{}; got a driver for CUDA 11\.8".format(*nvrtc.version())
    for use in (CudaBackend, Descent(gpu), lambda: pb.load(tmp_path / "f.pbk")):
        with pytest.raises(pb.UnsupportedError, match=versions):
            use()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"capability": (9, 0)}, pb.UnsupportedError, "runs sm_80, got cuda:0, which is sm_90"),
        ({"is_capturing": True}, pb.UnsupportedError, "being captured"),
        ({"failures": {"cuMemAlloc_v2": OUT_OF_MEMORY}}, pb.OutOfMemoryError, "a smaller batch"),
        (
            {"failures": {"cuDevicePrimaryCtxRetain": OUT_OF_MEMORY}},
            pb.OutOfMemoryError,
            "cuDevicePrimaryCtxRetain failed with CUDA_ERROR_OUT_OF_MEMORY",
        ),
    ],
)
def test_a_refused_call_launches_nothing(gpu, change, error, message):
    step = Descent(gpu)
    vars(gpu).update(change)
    with pytest.raises(error, match=message):
        step()
    assert gpu.take(*LAUNCHES) == []


def test_tensors_on_two_gpus_are_refused(gpu):
    step = Descent(gpu)
    step.ordinal = 1
    with pytest.raises(pb.ArgumentError, match=r"one GPU, got weight.* on cuda:0 and .* on cuda:1"):
        step()


def test_without_a_driver_cuda_compiles_but_does_not_run(monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", "libcuda-that-is-not-there.so")
    monkeypatch.setattr(driver, "load", driver.load.__wrapped__)
    expected = "expected an NVIDIA GPU with a driver.* cuda-sim runs on the CPU"
    with pytest.raises(pb.UnsupportedError, match=expected):
        backend_for.__wrapped__("cuda")
    program = program_for(ops.exp, [ir.TensorType((3,), np.dtype(float))], "cuda:sm_90")
    assert "CUDA for sm_90" in program.explain()
    with pytest.raises(pb.UnsupportedError, match=expected):
        program(np.ones(3))


@pytest.mark.parametrize("is_saved", [False, True], ids=["compiled", "saved"])
def test_tensor_cores_get_their_shared_memory_and_aligned_tensors(gpu, is_saved):
    types = {name: ir.TensorType((128, 128), np.dtype("float32")) for name in "wab"}
    graph = ir.trace(lambda w, a, b: w - a @ b, types)
    options = Options(tf32_matmul=True)
    largest = tensor_cores.WarpTiles(NVIDIA.mmas[-1], 128, 256, 16, 4, 4, 1)
    with mock.patch.object(tensor_cores, "choose_tile", return_value=largest):
        stage = compile_graph(graph, TARGET, updates={0: 0}, options=options).executable
        if is_saved:
            stage = launcher.RestoredStage(stage.stored())
    numbers = np.random.default_rng(0).integers(-4, 5, 128 * 128 + 4).astype("float32")
    w, a, b = (gpu.to_device(numbers)[i:][: 128 * 128].reshape(128, 128) for i in (1, 2, 4))
    expected = w - a @ b
    stage.run([x.ctypes.data for x in (w, a, b)], [])
    gpu.finish()
    np.testing.assert_array_equal(w, expected)
    calls = gpu.take("cuFuncSetAttribute", "cuMemcpyDtoDAsync")
    assert calls[0][3] > 48 << 10
    assert [call[2] for call in calls[1:3]] == [w.ctypes.data, a.ctypes.data] and len(calls) == 4


def test_a_saved_step_needs_only_the_driver(gpu, tmp_path, monkeypatch):
    path, loss_fn = tmp_path / "step.pbk", nn.CrossEntropyLoss(label_smoothing=0.1)
    model = Formula(lambda self, x: self.layer(x) * torch.tensor([1, 2, 3]), layer=nn.Linear(5, 3))
    twins = Twins(model, loss_fn, (normal(4, 5), torch.randint(3, (4,))))
    twins.step.save(path, target=TARGET)
    monkeypatch.setattr(nvrtc, "_library", None)
    step = pb.load(path)
    for rows in (4, 4, 4, 9):
        x, y = normal(rows, 5), torch.randint(3, (rows,))
        with pytest.raises(pb.OutOfRangeError):
            step(x.numpy(), y.numpy() + 3)
        expected = eager_step(twins.eager_model, loss_fn, twins.eager_optimizer, (x, y))
        assert_close(step(x.numpy(), y.numpy()), expected.numpy())
        step.save(path)
    assert gpu.take("cuGraphLaunch")
    step.accumulate(x[:2].numpy(), y[:2].numpy())
    expected = eager_step(twins.eager_model, loss_fn, twins.eager_optimizer, (x, y))
    assert_close(step(x[2:].numpy(), y[2:].numpy()), expected.numpy())
    output = twins.eager_model(x).detach()
    assert_close(step.predict(x.numpy()), output.numpy())
    assert_close(step.evaluate(x.numpy(), y.numpy()), loss_fn(output, y).numpy())
    step.save(path)
    own = [list(x.code.details["tensors"].values()) for x in read_bundle(path).stages.values()]
    assert len(set().union(*own)) < sum(map(len, own))
    model.load_state_dict(pb.load(path).state_dict())
    assert_close(model.state_dict(), twins.eager_model.state_dict())

    with pytest.raises(pb.ShapeError, match="32-bit indices"):
        launcher.RestoredStage(read_bundle(path).code).run([], [2**31])
    monkeypatch.setattr(driver.current_device(), "architecture", "sm_90")
    with pytest.raises(pb.UnsupportedError, match=f"{path}: cuda: expected a GPU that runs sm_80"):
        pb.load(path)
