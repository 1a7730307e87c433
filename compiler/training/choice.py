"""Which tensors of a model from a file are trained.

A pattern such as `layer4.*` takes only weights, so that it leaves a layer's running statistics
alone. A constant must be named in full.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from pullback.compiler.training.model import Model
from pullback.compiler.transforms.autodiff import gradient_sources
from pullback.ir import Tensor
from pullback.ir.errors import ArgumentError, DTypeError


def choose_variables(
    model: Model, wrt: Sequence[str] = (), freeze: Sequence[str] = (), *, of_inputs: bool = False
) -> dict[str, Tensor]:
    """What `wrt` names, or else every weight, less what `freeze` names.

    A weight that no output depends on is left out, unless it is named in full.
    """
    tensors = {name: model.state[name].tensor for name in stored_names(model)}
    tensors |= model.inputs if of_inputs else {}
    owners = {name: name for name in tensors} | dict(model.state_dict)  # A tied weight has several.
    owners |= {old: name for name, old in model.old_names.items()}
    named = {owners[name] for name in wrt if name in owners}
    chosen = [] if wrt else list(model.weights)
    for pattern in wrt:
        found = _matches("--wrt", pattern, owners)
        if pattern not in owners and not set(found) & set(model.weights):
            raise ArgumentError(
                f"--wrt: expected a pattern that matches a weight, got '{pattern}', which matches "
                f"only others, such as {found[0]}; name those in full"
            )
        chosen += found if pattern in owners else [x for x in found if x in model.weights]
    frozen = {name for pattern in freeze for name in _matches("--freeze", pattern, owners)}
    reached = set().union(*map(gradient_sources, model.outputs.values()))
    variables = {
        name: tensors[name]
        for name in chosen
        if name not in frozen and (name in named or tensors[name].node in reached)
    }
    for name, x in variables.items():
        if not x.type.is_float:
            raise DTypeError(f"expected a float to differentiate by, got '{name}', a {x.type}")
        if name in model.updates:
            raise ArgumentError(f"cannot train '{name}', which the model itself writes to")
    if not variables:
        others = [name for name, x in tensors.items() if x.node in reached and name not in frozen]
        hint = f"; --wrt can name others, such as {', '.join(others[:3])}" if others else ""
        raise ArgumentError(f"expected a weight that the outputs depend on, got none{hint}")
    return variables


def stored_names(model: Model) -> list[str]:
    """Its state, but for the key of its random numbers."""
    values = model.values
    return [name for name in model.state if name in values]


def matching(pattern: str, names: Collection[str]) -> Iterable[str]:
    """A name may hold brackets, and then means itself."""
    return [pattern] if pattern in names else (x for x in names if fnmatchcase(x, pattern))


def _matches(option: str, pattern: str, owners: Mapping[str, str]) -> list[str]:
    if found := [owners[name] for name in matching(pattern, owners)]:
        return found
    near = difflib.get_close_matches(pattern, owners, cutoff=0)
    raise ArgumentError(
        f"{option}: expected a tensor's name or a pattern that matches one, got '{pattern}'; "
        f"the nearest names are {', '.join(near) or 'none'}"
    )
