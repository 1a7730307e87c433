"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import pullback as pb
from pullback.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"(?:<!-- needs (.*?) -->\n)?```(python|sh)\n((?s:.*?))```")
# The other commands install, or have tests of their own.
COMMAND = re.compile(r"^pullback ((?:grad|compile|inspect|run) .*)", re.MULTILINE)
CASES = [
    *((name, "") for name, page in PAGES.items() if ("", "python") in (
        block[:2] for block in BLOCK.findall(page.read_text())
    )),
    pytest.param("training.md", "a download", marks=pytest.mark.models),
    pytest.param(
        "cuda.md", "a GPU", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
    ),
]  # fmt: skip


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """With the files that the pages take as given, and as if under torchrun."""
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]>'
        "model (float[n, 4] x) => (float[n, 10] y) { y = MatMul(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, 10, dtype="f"), "w"))
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", x=np.ones((2, 4), "f"), target=np.array([3, 9]))
    place = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (place | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "granted"), CASES)
def test_the_code_of_a_page_runs(name, granted, readers_folder):
    namespace, needs = {}, set()
    for need, language, code in BLOCK.findall(PAGES[name].read_text()):
        needs.add(need)
        if language == "sh":
            for command in COMMAND.findall(code):
                assert not main(shlex.split(command, comments=True)), command
        elif need in ("", granted):
            exec(compile(code, name, "exec"), namespace)
    for label, value in namespace.items():
        if label.startswith("test_"):
            value()
    assert granted in needs and {(name, need) for need in needs - {""}} <= {
        case.values for case in CASES if hasattr(case, "marks")
    }


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            # An anchor is its heading without punctuation.
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_every_page_and_every_public_name_is_listed():
    readme, api = (PAGES[name].read_text() for name in ("README.md", "api.md"))
    assert [name for name in PAGES if f"(docs/{name})" not in readme] == ["README.md"]
    names = [*pb.__all__, *pb.nn.__all__, *pb.nn.functional.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}[`.]", api)]


def test_every_public_name_has_a_docstring():
    modules = pb, pb.ops, pb.nn, pb.nn.functional
    public = {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}
    assert not [name for name, value in public.items() if not value.__doc__]


def test_the_reference_of_ops_is_current():
    page = runpy.run_path(str(ROOT / "scripts" / "ops_reference.py"))["page"]()
    assert PAGES["ops.md"].read_text() == page, "run `make ops-reference`"
