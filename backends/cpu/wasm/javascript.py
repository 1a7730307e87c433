"""A program for JavaScript: an ES module, its types, its WebAssembly and its weights.

The WebAssembly is the library for C, so both check and save alike. It also describes its own
tensors, which keeps all of the user's text out of the module.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources

from pullback.backends.cpu.aot.c_interface import c_sources
from pullback.backends.cpu.aot.c_tables import CProgram, callers_of
from pullback.backends.cpu.aot.c_text import literal
from pullback.backends.cpu.aot.linking import require_linker
from pullback.backends.cpu.machine import WASM
from pullback.backends.cpu.wasm.linking import link
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.folders import Folder
from pullback.backends.runtime.interface import ENTRY_POINTS, STAGES, Port, Role
from pullback.ir import DType, limits
from pullback.ir.errors import ArgumentError

_UNUSUAL_ARRAYS = {
    "bool": ["Uint8Array"],
    "uint8": ["Uint8Array", "Uint8ClampedArray"],
    "int64": ["BigInt64Array"],
    "uint64": ["BigUint64Array"],
    "float16": ["Uint16Array", "Float16Array"],
    "bfloat16": ["Uint16Array"],
}
# Each method, with its entry point and its comment.
_OF_A_FUNCTION = {"run": ("run", "Run once."), "predict": ("run", "The same as `run`.")}
_OF_A_STEP = {
    "step": ("run", "One update, on this batch and any micro-batches that wait."),
    "run": ("run", "The same as `step`."),
    "accumulate": ("accumulate", "Let a micro-batch join the batch of the next step."),
    "evaluate": ("evaluate", "The loss in eval mode. It changes nothing."),
    "predict": ("predict", "The model's outputs in eval mode. It changes nothing."),
}
_TRAINING = """\
  /** Drop the micro-batches that wait, and return their number. */
  discard(): number;
  /** A copy of the settings of each of the optimizer's groups. */
  readonly hyperparameters: Settings[];
  /** Such as `{ lr: 0.01 }`, in one of the optimizer's groups or by default in all. */
  setHyperparameters(settings: Partial<Settings>, group?: number): void;"""


class JsFolder(Folder):
    def __init__(self, folder: AnyPath, name: str) -> None:
        # It stands in URLs and in strings, as it is.
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
            raise ArgumentError(f"name: expected letters, digits, _ and -, got {name!r}")
        require_linker(WASM)
        self._name = name
        names = [f"{name}.{suffix}" for suffix in ("mjs", "d.ts", "d.mts", "wasm", "safetensors")]
        super().__init__(folder, names, unstamped=names[-2:], sharer=f"{name}.h")

    def write(self, program: CProgram) -> None:
        sources, digest = c_sources("net", program), _bridge_digest()
        limits.WASM_BYTES.require(len(sources.weights), "the weights")
        description = json.dumps({"bridge": digest, **_description(program)})
        texts = {
            "bridge.c": _source("bridge.c"),
            "system.h": _source("system.h"),
            "bridge.inc": f"#define MOST_BYTES {limits.WASM_BYTES.most}.0\n"
            f"static const char description[] = {literal(description)};",
        }
        files = {**sources.files, **{file: text.encode() for file, text in texts.items()}}
        # bridge.c includes it, so it is no source of its own.
        files["library.c.inc"] = files.pop("library.c")
        module, types = (
            _source(file).replace("NAME.", f"{self._name}.")
            for file in ("module.mjs", "module.d.ts")
        )
        scripts = [
            module.replace("BRIDGE_DIGEST", digest),
            types + "".join(f"{line}\n" for line in _declarations(program)),
            # This is where TypeScript looks for the types of a file that ends in .mjs.
            f'export * from "./{self._name}.js";\n',
        ]
        self.fill([*(text.encode() for text in scripts), link(files), sources.weights])


def _description(program: CProgram) -> dict[str, object]:
    def described(ports: Sequence[Port]) -> list[object]:
        return [
            {"name": x.name, "type": str(x.type), "arrays": _arrays(x.type.dtype)} for x in ports
        ]

    entries: dict[str, object] = {}
    for entry in ENTRY_POINTS:
        if entry not in program.stages:
            entries[entry] = {"absence": f"the step has no {entry}: {program.absent.get(entry)}"}
            continue
        own, _ = program.stages[entry]
        inputs, outputs = (described(own.having(role)) for role in (Role.INPUT, Role.OUTPUT))
        entries[entry] = {"number": STAGES.index(entry), "inputs": inputs, "outputs": outputs}
    interface = program.interface
    if "finish" in program.stages:
        # It stands in for `run`, and module.mjs knows tensors by their places.
        both = (callers_of(program.stages[name][0]) for name in ("run", "finish"))
        assert all(x.name == y.name for x, y in zip(*both, strict=True))
    return {
        "kind": interface.kind,
        "isPrivate": interface.privacy is not None,
        "hyperparameters": [list(group.items()) for group in interface.hyperparameters],
        "entries": entries,
    }


def _declarations(program: CProgram) -> Iterator[str]:
    """TypeScript merges this `Model` with that of module.d.ts."""
    is_step = program.interface.kind == "step"
    yield "export interface Model {"
    for method, (entry, comment) in (_OF_A_STEP if is_step else _OF_A_FUNCTION).items():
        if entry in program.stages:
            own, _ = program.stages[entry]
            yield f"  /** {comment} */\n  {method}(inputs: {{"
            yield from map(_field, own.having(Role.INPUT))
            yield "  }): {"
            yield from map(_field, own.having(Role.OUTPUT))
            yield "  };"
    if is_step:
        yield f"{_TRAINING}\n}}\n\nexport interface Settings {{"
        keys = dict.fromkeys(key for group in program.interface.hyperparameters for key in group)
        yield from (f"  {json.dumps(key)}: number;" for key in keys)
    yield "}"


def _field(port: Port) -> str:
    # Only recent versions of TypeScript know Float16Array.
    arrays = [x for x in _arrays(port.type.dtype) if x != "Float16Array"]
    data = " | ".join(arrays if port.role is Role.INPUT else arrays[:1])
    comment = json.dumps(str(port.type))[1:-1].replace("*/", "*\\/")
    return f"    /** {comment} */\n    {json.dumps(port.name)}: Tensor<{data}>;"


def _arrays(dtype: DType) -> list[str]:
    """The classes that may hold such elements. Results have the first."""
    return _UNUSUAL_ARRAYS.get(dtype.name, [f"{dtype.name.capitalize()}Array"])


def _bridge_digest() -> str:
    """A browser's cache may pair a module with the WebAssembly of another version."""
    return hashlib.sha256((_source("bridge.c") + _source("module.mjs")).encode()).hexdigest()[:16]


def _source(name: str) -> str:
    return resources.files("pullback.backends.cpu.wasm").joinpath("js", name).read_text("utf-8")
