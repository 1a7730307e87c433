"""The weights files that a library for C opens, refuses and writes."""

import ctypes
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from bare_python import BarePython
from c_library import ARGUMENT, DATA, FILE, OK, Library
from eager_training import Formula, assert_close, assert_same, eager_step, normal, weight
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import pullback as pb

FIRST = Path(__file__).parent / "first-weights"
EXAMPLE = torch.zeros(4, 3).double(), torch.zeros(4).long()
NAME = 'é😀"\\/\n'


def linear():
    model = nn.Linear(3, 2, bias=False).double()
    model.weight.data = torch.arange(6.0).double().view(2, 3) / 8
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.75, dampening=0.25)


def plain_step():
    model, optimizer = linear()
    return pb.train_step(model, cross_entropy, optimizer, EXAMPLE, target="reference")


def private_step():
    model, loss_fn = nn.Sequential(linear()[0], nn.Dropout()), nn.CrossEntropyLoss(normal(2) ** 0)
    optimizer, privacy = torch.optim.Adam(model.parameters(), lr=0.1), pb.Privacy(1, 1, 4, seed=1)
    return pb.train_step(model, loss_fn, optimizer, EXAMPLE, privacy, "reference")


def emitted(step, folder, entry_points=()):
    step.emit_c(folder, target="cpu", entry_points=entry_points)
    return Library(folder)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A tied weight with an awkward name, and an empty one."""
    model = Formula(lambda self, x: x * self.w + self.none.sum(), none=weight(0, 2))
    model.register_parameter(NAME, weight(3))
    model.w = model.get_parameter(NAME)
    optimizer, batch = torch.optim.Adam(model.parameters()), (normal(2, 3), normal(2, 3))
    step = pb.train_step(model, mse_loss, optimizer, batch, target="reference")
    yield (library := emitted(step, tmp_path_factory.mktemp("c")))
    library.close()


@pytest.fixture
def own(library):
    return (library.folder / "model.safetensors").read_bytes()


def opens(library, content):
    return library.open_bytes(bytes(content), 2) == OK


def saved(library):
    memory = ctypes.create_string_buffer((library.folder / "model.safetensors").stat().st_size)
    assert library.apply("save_bytes", memory, ctypes.c_size_t(len(memory))) == OK
    return memory.raw


def with_header(text, data):
    return len(text := text.encode()).to_bytes(8, "little") + text + data


def taken_apart(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def test_it_opens_the_same_tensors_however_they_are_written(library, own):
    tensors, (header, data) = safetensors.numpy.load(own), taken_apart(own)
    more = {"a": np.ones(5, "int8"), "z": np.ones((1,) * 9, "complex64"), **tensors}
    tied = {"w" if name == NAME else name: x for name, x in tensors.items()}
    backwards = {name: dict(reversed(x.items())) for name, x in reversed(header.items())}
    for content in [
        safetensors.numpy.save(more, {"format": "pt", "}": '"{\\'}),
        safetensors.numpy.save(tied),
        with_header(json.dumps(backwards, indent="\t").replace("/", "\\/"), data),
        with_header(json.dumps(header | {"__metadata__": None}, ensure_ascii=False), data),
    ]:
        assert opens(library, content), library.message
        assert saved(library) == own


def test_what_it_saves_has_zlibs_checksum_and_any_damage_is_noticed(library):
    assert library.open(2) == OK
    library.step(normal(2, 3), normal(2, 3))
    content = saved(library)
    stated = taken_apart(content)[0]["__metadata__"]["pullback.crc32"]
    start = content.index(stated.encode())
    assert int(stated, 16) == zlib.crc32(content[start + 8 :])
    for position in range(len(content)):
        changed = bytearray(content)
        changed[position] ^= 1 << position % 8
        # Another key for the metadata, or a digit in upper case, does no harm.
        assert not opens(library, changed) or (position < start + 8 and saved(library) == content)
    assert "damaged: it does not match its checksum" in library.message


def test_another_tool_may_change_the_tensors_and_keep_the_metadata(library, own):
    tensors, (header, data) = safetensors.numpy.load(own), taken_apart(own)
    tensors[NAME] = np.array([1.0, 2, 3])
    assert opens(library, safetensors.numpy.save(tensors, header["__metadata__"]))
    assert library.find("w", float).tolist() == [1, 2, 3]
    for separators in (",", ":"), (", ", ": "):
        assert opens(
            library, with_header(json.dumps(header, separators=separators), data[:-1] + b"\1")
        )


def test_a_file_that_does_not_fit_is_refused_with_the_reason(library, own):
    tensors, (header, data) = safetensors.numpy.load(own), taken_apart(own)
    rate, save = "optimizer/group_0.lr", safetensors.numpy.save
    twice = f'{json.dumps(header)[:-1]}, "none": {json.dumps(header["none"])}}}'
    overlapping = header | {rate: header["optimizer/group_0.eps"]}
    for content, message in [
        (with_header(json.dumps(overlapping), data), "expected tensors that lie end to end"),
        (save(tensors | {NAME: np.ones(3, "f")}), "expected float64[3], got float32[3]"),
        (save(tensors | {NAME: np.ones((3, 1))}), "expected float64[3], got float64[3, 1]"),
        (save({rate: tensors[rate]}), "got none"),
        (save({name: tensors[name] for name in (NAME, "none")}), "pass this file to model_load"),
        (save(tensors | {rate: np.array(np.nan)}), f"weights: {rate}: expected a finite number"),
        (with_header(twice, data), "expected one none, got two"),
        (with_header(json.dumps(header)[:-1] + ",}", data), "malformed"),
        (b"version https://git-lfs.github.com", "expected a safetensors file"),
    ]:
        assert not opens(library, content) and message in library.message


def test_loading_replaces_all_of_the_state_dict_or_nothing(library, own):
    assert library.open(2) == OK
    library.step(normal(2, 3), normal(2, 3))
    before, new = safetensors.torch.load(saved(library)), normal(3)
    safetensors.torch.save_file({"w": new}, library.folder / "part")
    assert library.load("part") == FILE and "expected a tensor none" in library.message
    assert_same(safetensors.torch.load(saved(library)), before)
    whole = safetensors.torch.save(safetensors.torch.load(own) | {NAME: new})
    assert library.apply("load_bytes", whole, ctypes.c_size_t(len(whole))) == OK
    memory = ctypes.create_string_buffer(len(own))
    assert library.apply("save_bytes", memory, ctypes.c_size_t(len(own) - 1)) == ARGUMENT
    assert library.save("saved") == OK and (library.folder / "saved").read_bytes() == saved(library)
    assert_same(safetensors.torch.load(saved(library)), before | {NAME: new})


def test_a_bad_setting_neither_trains_nor_is_saved(library, own):
    assert library.open(2) == OK
    batch = {"input": np.ones((3, 3)), "target": np.ones((3, 3)), "loss": np.empty(())}
    assert library.run(**batch) == ARGUMENT
    assert library.apply("reserve", ctypes.byref(ctypes.c_int64(3))) == OK
    for key, value in [("lr", -1), ("lr", np.nan), ("eps", np.inf), ("beta2", 1)]:
        setting = library.find(f"optimizer/group_0.{key}", float)
        good, setting[...] = setting.item(), value
        assert library.run(**batch) == library.save("bad") == ARGUMENT
        assert f"{key}: expected a " in library.message
        setting[...] = good
    assert saved(library) == own and library.run(**batch) == OK


def test_the_first_releases_weights_still_train(tmp_path):
    library, (model, optimizer) = emitted(plain_step(), tmp_path), linear()
    assert library.open(5, file=FIRST / "plain.safetensors") == OK
    for batch in ((normal(n, 3), torch.randint(2, (n,))) for n in (5, 1, 3)):
        expected = eager_step(model, cross_entropy, optimizer, batch)
        assert_close(library.step(*batch), expected.item())
    library.close()


@pytest.mark.slow
def test_the_first_releases_private_weights_still_train(tmp_path):
    library, file = emitted(private_step(), tmp_path), FIRST / "private.safetensors"
    assert library.open(4, file=file) == OK
    library.step(*EXAMPLE)
    state = safetensors.numpy.load(saved(library))
    assert state["privacy/steps"] == state["privacy/key"].item() == 1
    library.close()


PREDICT = """
import numpy as np, pullback as pb
step = pb.load("step.pbk")
print(step.predict(np.ones((1, 3), "float16")).tolist())
step.save("step.pbk")
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_stay_16_bits(dtype, tmp_path):
    def forward(self, x):
        torch._assert_async((x < 9).all(), "small")
        return self.layer(x.to(dtype))

    model, x = Formula(forward, layer=nn.Linear(3, 2).to(dtype)), torch.ones(2, 3).half()
    batch, optimizer = (x, torch.zeros(2).long()), torch.optim.SGD(model.parameters(), 0.5)
    step = pb.train_step(model, cross_entropy, optimizer, batch)
    step.save(tmp_path / "step.pbk")
    library, loaded = emitted(step, tmp_path, None), pb.load(tmp_path / "step.pbk")
    assert library.open(2) == OK
    arrays = {"input": x.numpy(), "target": batch[1].numpy()}
    for _ in range(4):
        loss = np.empty_like(expected := loaded(**arrays))
        assert library.run(**arrays, loss=loss) == OK
        assert float(loss) == float(expected) == step(*batch).item()
    assert loaded.loss_scale == step.loss_scale
    loaded.load_state_dict(model.state_dict())
    assert library.run(**arrays | {"input": 9 * x.numpy()}, loss=loss) == DATA
    state = safetensors.torch.load(saved(library))
    assert_same({key: state[key] for key in model.state_dict()}, dict(model.state_dict()))
    library.close()
    loaded.save(tmp_path / "step.pbk")
    model.load_state_dict(pb.load(tmp_path / "step.pbk").state_dict())
    assert_same({key: state[key] for key in model.state_dict()}, dict(model.state_dict()))

    python = BarePython(tmp_path)
    if dtype == torch.bfloat16:
        assert "needs the package ml_dtypes" in python("-c", PREDICT, cwd=tmp_path).stderr
        python.install("ml_dtypes")
    done = python("-c", PREDICT, cwd=tmp_path)
    assert json.loads(done.stdout or "null") == model(x[:1]).tolist(), done.stderr
