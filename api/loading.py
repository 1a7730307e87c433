"""`load`: a saved function or training step, with numpy and safetensors alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from pullback.account import note_discarded
from pullback.backends.runtime.bundle import blaming, read_bundle
from pullback.backends.runtime.files import AnyPath
from pullback.backends.runtime.interface import ENTRY_POINTS, PRIVATE_STEPS, READ_ONLY, Role
from pullback.backends.runtime.runner import Runner, as_array, require_names
from pullback.backends.runtime.settings import range_of
from pullback.compiler.jit.arguments import is_tensor
from pullback.compiler.training.scaling import GROWTH_TRACKER, SCALE, require_scale
from pullback.ir import Array, trees
from pullback.ir.errors import ArgumentError, UnsupportedError
from pullback.privacy import CELL, Privacy
from pullback.private_runner import PrivateRunner


class Weight(np.ndarray[Any, Any]):
    """An array that torch takes for a tensor, so that `model.load_state_dict` accepts it."""

    ledger: str | None = None
    """What it has cost in privacy. That passes to whatever loads it."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        from pullback.compiler.frontends.torch.metadata import tensor_of

        def plain(x: object) -> object:
            return tensor_of(np.asarray(x)) if isinstance(x, cls) else x

        is_copy = getattr(function, "__name__", None) == "copy_" and len(args) > 1
        if is_copy and (ledger := getattr(args[1], "ledger", None)):
            vars(args[0])[CELL] = [ledger]
        args, kwargs = trees.map_leaves(plain, (args, kwargs or {}))
        return function(*args, **kwargs)


class EntryPoint:
    """Call it as the function or the model was called, on numpy arrays."""

    def __init__(self, runner: Runner, name: str) -> None:
        self._runner, self._name = runner, name
        self._interface = runner.bundle.stages[name].interface
        self.inputs = {port.name: port.type for port in self._interface.having(Role.INPUT)}
        self.outputs = {port.name: port.type for port in self._interface.having(Role.OUTPUT)}
        self._complex = {(x.name, x.role) for x in self._interface.ports if x.is_complex}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            leaves: list[Any] = self._results(self._by_name(args, kwargs))
        except BaseException as error:
            self._fail(error)
        for position, constant in self._interface.constant_results.items():
            leaves.insert(position, constant)
        return self._interface.returns.build(leaves)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The same call, by the names in `inputs` and `outputs`."""
        try:
            return dict(zip(self.outputs, self._results(inputs), strict=True))
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        if isinstance(self._runner, PrivateRunner) and self._name not in READ_ONLY:
            note_discarded(error, self._runner.discard())
        raise error

    def _results(self, inputs: Mapping[str, Any]) -> list[Array]:
        if not self._complex:
            return self._runner(self._name, inputs)
        outputs = self._runner(self._name, self._paired(inputs, Role.INPUT))
        return self._joined(self.outputs, Role.OUTPUT, outputs)

    def _paired(self, values: Mapping[str, Any], role: Role) -> dict[str, Any]:
        """The code has a complex number as two real ones."""
        paired = dict(values)
        for name in values:
            if (name, role) in self._complex and np.iscomplexobj(x := as_array(name, values[name])):
                paired[name] = np.stack([x.real, x.imag], -1)
        return paired

    def _joined(self, names: Iterable[str], role: Role, arrays: list[Array]) -> list[Array]:
        return [
            np.ascontiguousarray(x).view(np.result_type(x, 1j))[..., 0]
            if (name, role) in self._complex
            else x
            for name, x in zip(names, arrays, strict=True)
        ]

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names, constants = self._interface.positional, self._interface.constant_arguments
        if self._runner.interface.kind == "step" and len(args) == len(names) + 1:
            # The model's last input may be a dict of keywords.
            at = len(args) - (1 if self._name == "predict" else 2)
            if isinstance(args[at], Mapping):
                args, kwargs = (*args[:at], *args[at + 1 :]), {**args[at], **kwargs}
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            keywords = f" and then {', '.join(kwargs)}" * bool(kwargs)
            raise ArgumentError(
                f"expected the arguments {', '.join(names)}; got {len(args)} by position{keywords}"
            )
        leaves, structure = trees.flatten({**dict(zip(names, args, strict=False)), **kwargs})
        given = dict(zip(structure.paths(""), leaves, strict=True))
        for name in given.keys() & constants.keys():
            if repr(value := given.pop(name)) != constants[name]:
                got = "a tensor" if is_tensor(value) else repr(value)
                raise ArgumentError(
                    f"{name} was compiled in: expected {constants[name]}, got {got}"
                )
        return given

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {type}" for name, type in self.inputs.items())
        return f"<{type(self).__name__} ({inputs}) for {self._runner.bundle.code.target}>"


class LoadedFunction(EntryPoint):
    """Call it as the function was called, on numpy arrays."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, "run")

    def state_dict(self) -> dict[str, Weight]:
        """A copy of the parameters and buffers, under the model's own names."""
        ports = self._interface.state_dict
        copies = self._joined(ports.values(), Role.STATE, self._runner.copies(ports.values()))
        state = {key: x.view(Weight) for key, x in zip(ports, copies, strict=True)}
        if isinstance(self._runner, PrivateRunner):
            ledger = self._runner.account.ledger.encoded()
            for x in state.values():
                x.ledger = ledger
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the parameters and buffers. An optimizer's state stays as it is.

        It also takes a library's weights, which have that state and one name of each tied weight.
        """
        if not isinstance(state, Mapping):
            raise ArgumentError(f"state: expected a dict of tensors, got a {type(state).__name__}")
        ports, stored = self._interface.state_dict, self._runner.bundle.state
        values = {name: state[key] for key, name in ports.items() if key in state}
        needed = [key for key, name in ports.items() if key in state or name not in values]
        given = {key: x for key, x in state.items() if key in ports or key not in stored}
        require_names("the keys", needed, given)
        steps = as_array(PRIVATE_STEPS, state.get(PRIVATE_STEPS, 0))
        if steps.shape or steps.dtype.kind not in "iu" or steps < 0:
            raise ArgumentError(f"{PRIVATE_STEPS}: expected a count, got {steps!r}")
        self._runner.assign(self._paired(values, Role.STATE))
        if isinstance(self._runner, PrivateRunner):
            ledgers = {x.ledger for x in values.values() if isinstance(x, Weight) and x.ledger}
            self._runner.inherit(sorted(ledgers), int(steps))

    def save(self, path: AnyPath) -> None:
        """With the state as it is now. This needs no compiler."""
        self._runner.save(path)

    def explain(self) -> str:
        """The kernels, their schedules and the memory."""
        return self._runner.bundle.report


class LoadedStep(LoadedFunction):
    """`loss = step(*inputs, target)` trains the weights that the step holds."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._others = {
            name: EntryPoint(runner, name)
            for name in ENTRY_POINTS[1:]
            if name in runner.bundle.stages
        }

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Let a micro-batch join the next step's batch, and return its own loss."""
        return self.entry_point("accumulate")(*args, **kwargs)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """What a step would return, but in eval mode. It changes nothing."""
        return self.entry_point("evaluate")(*args, **kwargs)

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs in eval mode. It takes no target, and changes nothing."""
        return self.entry_point("predict")(*args, **kwargs)

    def discard(self) -> int:
        """Drop the micro-batches that wait, and return their number."""
        return self._runner.discard()

    @property
    def entry_points(self) -> tuple[str, ...]:
        """Those that the file has."""
        return "run", *self._others

    def entry_point(self, name: str) -> EntryPoint:
        """It has `inputs`, `outputs` and `run` of its own."""
        if name in self.entry_points:
            return self._others.get(name, self)
        if name in (absent := self._runner.bundle.absent):
            raise UnsupportedError(f"the step has no {name}: {absent[name]}")
        raise ArgumentError(f"expected one of {', '.join(ENTRY_POINTS)}; got {name!r}")

    @property
    def hyperparameters(self) -> list[dict[str, float]]:
        """A copy of the settings of each of the optimizer's groups."""
        return [
            dict(zip(group, map(float, self._runner.copies(group.values())), strict=True))
            for group in self._interface.hyperparameters
        ]

    def set_hyperparameters(self, group: int | None = None, **settings: float) -> None:
        """Such as `lr=0.01`, in one of the optimizer's groups or by default in all."""
        groups = dict(enumerate(self._interface.hyperparameters))
        if group is not None and group not in groups:
            raise ArgumentError(f"group: expected one of {list(groups)}, got {group!r}")
        values: dict[str, Any] = {}
        for ports in groups.values() if group is None else [groups[group]]:
            for key, value in settings.items():
                if key not in ports or not isinstance(value, Real):
                    raise ArgumentError(
                        f"expected a number for some of {', '.join(ports)}; got {key}={value!r}"
                    )
                (present,) = self._runner.copies([ports[key]])
                if not (valid := range_of(key, float(present))).admits(float(value)):
                    raise ArgumentError(f"{key}: expected {valid.text}, got {value}")
                values[ports[key]] = np.array(float(value), present.dtype)
        self._runner.assign(values)

    @property
    def loss_scale(self) -> float | None:
        """None unless it scales its loss, as a step with gradients in float16 does."""
        state = self._runner.bundle.state
        return float(self._runner.copies([SCALE])[0]) if SCALE in state else None

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        if self.loss_scale is None:
            raise ArgumentError("loss_scale: expected a step that scales its loss, got another")
        scale = np.array(require_scale(value), "float32")
        self._runner.assign({SCALE: scale, GROWTH_TRACKER: np.array(0, "int32")})

    @property
    def privacy(self) -> Privacy | None:
        return self._runner.account.privacy if isinstance(self._runner, PrivateRunner) else None

    @property
    def private_steps(self) -> int:
        """How many steps `epsilon` accounts for. Setting it adds some, and never removes any."""
        return self._private("private_steps").account.ledger.steps

    @private_steps.setter
    def private_steps(self, count: int) -> None:
        self._private("private_steps").set_steps(count)

    @property
    def privacy_ledger(self) -> str:
        """The account, for a torch optimizer's `param_groups[0]["privacy_ledger"]`."""
        return self._private("privacy_ledger").account.ledger.encoded()

    def epsilon(self, delta: float) -> float:
        """The ε for which the steps so far are (ε, δ)-differentially private."""
        return self._private("epsilon").account.epsilon(delta)

    def _private(self, user: str) -> PrivateRunner:
        if not isinstance(self._runner, PrivateRunner):
            raise ArgumentError(f"{user}: expected a step that was given privacy, got privacy=None")
        return self._runner


def load(path: AnyPath) -> Any:
    """The `LoadedFunction` or `LoadedStep` in a `.pbk` file.

    This runs the native code in the file, so load only files that you trust.
    """
    bundle = read_bundle(path)
    is_step = bundle.interface.kind == "step"
    with blaming(path):
        runner = (PrivateRunner if is_step and bundle.interface.privacy else Runner)(bundle)
    return (LoadedStep if is_step else LoadedFunction)(runner)
