"""The launcher's calls to the driver, and their results, against a recording stand-in."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from differences import program_for
from eager_training import Formula, Twins, assert_close, eager_step, normal
from recording_driver import OUT_OF_MEMORY, RecordingDriver
from torch import nn

import pullback as pb
from pullback import ir, ops
from pullback.backends import backend_for
from pullback.backends.cuda import CudaBackend, driver, launcher, nvrtc, storage
from pullback.backends.runtime.bundle import read_bundle
from pullback.compiler.driver import compile_graph
from pullback.conformance import CHECKS

TARGET = "cuda:sm_80"
COPIES = ("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamSynchronize")
LAUNCHES = ("cuLaunchKernel", "cuGraphLaunch")
N = ir.named("n")


@pytest.fixture
def gpu(monkeypatch):
    sources, compile_cubin = {}, nvrtc.compile_cubin

    def remembering(source, architecture):
        cubin = compile_cubin(source, architecture)
        sources[cubin.image] = source
        return cubin

    library = RecordingDriver(sources)
    loaded = driver.Driver(library)
    monkeypatch.setattr(nvrtc, "compile_cubin", remembering)
    monkeypatch.setattr(driver, "load", lambda: loaded)
    monkeypatch.setattr(launcher, "_workspaces", {})
    yield library
    assert (library.mistakes, library.contexts) == ([], [])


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
    assert names(gpu.take(*COPIES)) == ["cuMemcpyHtoDAsync", "cuStreamSynchronize"]  # constants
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
    allocation, launch = gpu.take("cuMemAlloc", "cuGraphLaunch")
    assert (allocation[0], launch[-1]) == ("cuMemAlloc_v2", 0x6000), "streams share no workspace"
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


def test_a_stage_that_is_dropped_frees_its_graph_and_its_constants(gpu):
    step = Descent(gpu)
    step()
    step()
    gpu.take()
    del step
    gc.collect()
    freed = ["cuGraphDestroy", "cuGraphExecDestroy", "cuMemFree"]
    assert sorted(names(gpu.take(*freed))) == freed


def test_the_architecture_defaults_to_that_of_the_gpu(gpu):
    assert CudaBackend().architecture == "sm_86"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"capability": (9, 0)}, pb.UnsupportedError, "runs sm_80, got cuda:0, which is sm_90"),
        ({"is_capturing": True}, pb.UnsupportedError, "being captured"),
        (
            {"failures": {"cuMemAlloc_v2": OUT_OF_MEMORY}},
            pb.PullbackError,
            "cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY",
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
    expected = "expected an NVIDIA GPU with a driver .* cuda-sim runs on the CPU"
    with pytest.raises(pb.UnsupportedError, match=expected):
        backend_for.__wrapped__("cuda")
    program = program_for(ops.exp, [ir.TensorType((3,), np.dtype(float))], "cuda:sm_90")
    assert "CUDA for sm_90" in program.explain()
    with pytest.raises(pb.UnsupportedError, match=expected):
        program(np.ones(3))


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
    model.load_state_dict(pb.load(path).state_dict())
    assert_close(model.state_dict(), twins.eager_model.state_dict())

    with pytest.raises(pb.ShapeError, match="32-bit indices"):
        storage.RestoredStage(read_bundle(path).code).run([], [2**31])
    monkeypatch.setattr(driver.current_device(), "architecture", "sm_90")
    with pytest.raises(pb.UnsupportedError, match=f"{path}: cuda: expected a GPU that runs sm_80"):
        pb.load(path)
