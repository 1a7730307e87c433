"""Whether the parts of a `.pbk` file agree with each other.

Native code gets bare addresses. So two stages that differ on a tensor's shape would write beyond
it, and a weight that no state fills would be whatever the memory held. Whether the manifest is true
of the code itself cannot be told.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping

import numpy as np

from pullback.backends.runtime.interface import PRIVATE_STEPS, WAITING, Interface, Port, Role
from pullback.ir import Array, TensorType, sizes


def require_consistent(stages: Mapping[str, Interface], state: Mapping[str, Array]) -> None:
    run, held = stages["run"], dict[str, Port]()
    for stage, interface in stages.items():
        _require_callable(stage, interface)
        for port in interface.held:
            first, label = held.setdefault(port.name, port), f"{stage}: {port.name!r}"
            _require(label, first.type, port.type)
            _require(f"{label}: the layout", first.layout, port.layout)
            _require(f"{label}: being stored", port.role.is_stored, port.name in state)
    found = {name: TensorType(x.shape, x.dtype) for name, x in state.items()}
    listed = {port.name: port.type for port in run.stored}
    for name in listed | found:
        _require(f"state {name!r}", listed.get(name), found.get(name))
    for name in run.state_dict.values():
        _require(f"state_dict: {name!r} being stored", True, name in state)
    for name in sorted(run.settings):
        _require(f"setting {name!r}: the shape", (), found[name].shape)
    _require("having finish", "accumulate" in stages, "finish" in stages)
    for name, is_needed in (PRIVATE_STEPS, run.privacy is not None), (WAITING, "finish" in stages):
        count = TensorType((), np.dtype("int64")) if is_needed else None
        _require(name, count, held[name].type if name in held else None)


def _require_callable(stage: str, interface: Interface) -> None:
    inputs, outputs = interface.having(Role.INPUT), interface.having(Role.OUTPUT)
    for port, due in zip(interface.ports, [*inputs, *interface.held, *outputs], strict=True):
        label, rank = f"{stage}: {port.name!r}", port.type.rank
        _require(f"{stage}: the next port", due.name, port.name)
        _require(f"{label}: the layout's axes", list(range(rank)), sorted(port.layout))
        if port.is_complex:
            _require(f"{label}: the last axis", (2,), port.type.shape[-1:])
    atoms = (sizes.as_atom(size) for port in inputs for size in port.type.shape)
    given = list(dict.fromkeys(atom.text for atom in atoms if isinstance(atom, sizes.Name)))
    _require(f"{stage}: the named sizes", given, list(interface.sizes))
    types = [x.type for x in (*inputs, *outputs)] + [x.checked for x in interface.assertions]
    for used, known in [
        ([*interface.counts, *(size for x in types for size in x.shape)], given),
        ([size for port in interface.held for size in port.type.shape], []),
    ]:
        names = {name.text for size in used for name in sizes.names_in(size)}
        _require(f"{stage}: the sizes that no input gives", set(), names.difference(known))
    leaves = len(interface.returns.paths(""))
    _require(f"{stage}: the results", leaves, len(outputs) + len(interface.constant_results))


def _require(what: str, expected: object, got: object) -> None:
    if got != expected:
        shown = [x if isinstance(x, TensorType) else reprlib.repr(x) for x in (expected, got)]
        raise ValueError(f"{what}: expected {shown[0]}, got {shown[1]}")
