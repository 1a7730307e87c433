"""Running torch's operators on stand-ins that hold tensors of the IR, and no data.

The code keeps its real parameters, since they are the keys of its state. Each function of torch
gets their stand-ins instead.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch.aliasing import Alias, Storage
from pullback.compiler.frontends.torch.foreach import unrolled
from pullback.compiler.frontends.torch.metadata import array_of, dtype_of
from pullback.compiler.frontends.torch.optimizer.markers import Markers
from pullback.compiler.frontends.torch.optimizer.numbers import (
    UNKNOWN,
    Flow,
    Refusal,
    ValueNeeded,
    fixed,
    number_of,
)
from pullback.compiler.frontends.torch.pairs import has_complex
from pullback.compiler.frontends.torch.recording import unwatched
from pullback.compiler.frontends.torch.translate import Translator
from pullback.ir.errors import PullbackError, UnsupportedError
from pullback.ir.types import FLOAT32, FLOAT64, INT64, DType

aten = torch.ops.aten
_CPU = torch.device("cpu")
_FLOATS: dict[torch.dtype, DType] = {torch.float64: FLOAT64} | dict.fromkeys(
    [torch.float32, torch.bfloat16, torch.float16], FLOAT32
)
_SAME = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
_OF_THE_REAL = ("requires_grad", "is_leaf", "grad_fn", "_version")
_DATA = ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "backward", "grad")
_RESHAPING = ("detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "resize_as_")
_FROM_LISTS = ("tensor", "as_tensor", "new_tensor")


class StandIn(torch.Tensor):
    alias: Alias
    gradient: Any = None
    """Or the tensor's name, if it has one that the graph lacks."""
    original: torch.Tensor | None = None

    @staticmethod
    def __new__(cls: Any, alias: Alias, like: torch.Tensor, device: Any) -> StandIn:
        x: StandIn = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        x.alias = alias
        return x

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedError("expected a tensor with data, got one from tracing an optimizer")


class Tracer:
    """Of one run of a step."""

    def __init__(self, flow: Flow, stand_in_for: Callable[[torch.Tensor], StandIn]) -> None:
        self._flow, self._stand_in_for = flow, stand_in_for
        self._refusals = Refusals()
        self.translator = Translator({}, (), self._refusals)
        self._markers = Markers()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with _Operators(self._operator), _Functions(self._function):
            yield

    def _function(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            return self._property(func, getattr(func.__self__, "__name__", ""), *args)
        if name.startswith("_foreach_"):
            return self._for_each(name, args, kwargs)
        if name in _DATA:
            raise Refusal(f"{name}() of a tensor")
        if name == "__hash__":
            return id(args[0])
        args, kwargs = _mapped(self._stand_in, (args, kwargs))
        if name in ("item", "tolist"):
            return self._items(args[0]) if name == "tolist" else self._item(args[0])
        if name in ("__bool__", "is_nonzero"):
            return bool(self._item(args[0]))
        if name in ("__float__", "__int__", "__index__"):
            return getattr(fixed(self._item(args[0])), name)()
        if name in ("__repr__", "__format__"):
            return UNKNOWN
        if name == "__deepcopy__":
            return args[0].clone()
        if name in _RESHAPING:
            return self._reshaped(name, *args, **kwargs)
        if name in _FROM_LISTS and type(args[-1]) in (list, tuple):
            args = *args[:-1], _mapped(self._items, args[-1])
        return self._marked(func, args, kwargs)

    def _property(self, func: Any, name: str, x: torch.Tensor, *value: Any) -> Any:
        own = self._stand_in(x)
        if name in ("grad", "_grad"):
            if func.__name__ != "__get__":
                own.gradient = value[0] if value else None
            if isinstance(own.gradient, str):
                raise Refusal(f"reading the gradient of {own.gradient}, which the optimizer lacks")
            return own.gradient
        if name != "data":
            return func(x if name in _OF_THE_REAL else own, *value)
        for new in map(self._stand_in, value):
            if (new.shape, new.dtype) != (own.shape, own.dtype):
                raise Refusal("giving a tensor .data of another shape or dtype")
            own.alias = new.alias
        return StandIn(own.alias, own, own.device)

    def _reshaped(self, name: str, x: StandIn, *args: Any, **kwargs: Any) -> StandIn:
        if name.startswith("resize"):
            shape = args[0].shape if name == "resize_as_" else args[0] if len(args) == 1 else args
            new: Any = x.view(shape) if x.numel() else x.new_empty(shape)
        else:
            new = getattr(x, name.removesuffix("_"))(*args, **kwargs)
        if x.original is not None and new.shape != x.shape:
            raise Refusal(f"{name}() of a parameter")
        with torch._C._DisableTorchDispatch():
            x.data, x.alias = new, new.alias
        return x

    def _for_each(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name.startswith("_foreach_addc"):  # Its factors may come as one tensor.
            args = [*args[:3], *(self._items(self._stand_in(x)) for x in args[3:])]
        try:
            calls = unrolled(name, args, kwargs)
        except UnsupportedError:
            raise Refusal(f"torch.{name}") from None
        return tuple(itertools.starmap(self._function, calls))

    def _stand_in(self, x: Any) -> Any:
        is_real = isinstance(x, torch.Tensor) and type(x) is not StandIn
        return self._stand_in_for(x) if is_real else x

    def _item(self, x: StandIn) -> Any:
        value = x.alias.read()
        if value.size != 1:
            raise RuntimeError(f"a tensor with {value.size} elements is not a number")
        kind = float if x.is_floating_point() else bool if x.dtype == torch.bool else int
        scalar = value.reshape().astype(bool if kind is bool else float)
        return number_of(scalar, kind, self._flow)

    def _items(self, x: Any) -> Any:
        if type(x) is not StandIn:
            return x
        return list(map(self._items, x.unbind())) if x.ndim else self._item(x)

    def _marked(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._markers = markers = Markers(_leaves((args, kwargs)))
        args, kwargs = _mapped(markers.mark, (args, kwargs))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if markers.numbers:
                raise ValueNeeded(*(markers.unseen or markers.numbers).values()) from error
            if isinstance(error, PullbackError):
                raise Refusal(str(error)) from None
            raise
        if markers.unseen:
            raise ValueNeeded(*markers.unseen.values())
        is_original = type(result) is StandIn and result.original is not None
        return result.original if is_original else result

    def _operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and type(args[0]) is not StandIn:
            dtype_of(x := args[0], "optimizer: a tensor in its step")
            return StandIn(Storage(self._markers.tensor(array_of(x))), x, x.device)
        args, kwargs = _mapped(self._stand_in, (args, kwargs))
        if op in _SAME:
            return StandIn(args[0].alias, args[0], args[0].device)
        if op is aten._local_scalar_dense.default:
            return self._markers.mark(self._item(args[0]))
        if torch.Tag.inplace_view in op.tags or op is aten.as_strided.default:
            raise Refusal(f"{op}, which changes a tensor's strides")
        example = _inferred(op, *_mapped(_described, (args, tuple(kwargs.items()))))
        operands = [x for x in _leaves((args, kwargs)) if type(x) is StandIn]
        dtypes = [x.dtype.to_real() for x in (*_leaves(example), *operands)]
        dtype: DType = next((_FLOATS[x] for x in dtypes if x in _FLOATS), INT64)
        names = [*(slot.name for slot in op._schema.arguments[: len(args)]), *kwargs]
        values = [
            self._markers.operand(x, dtype) if name in _operands_of(op) else x
            for name, x in zip(names, (*args, *kwargs.values()), strict=True)
        ]
        module, node = _module_of(op, len(args), tuple(kwargs))
        node.meta["val"] = example
        for source, value in zip(node.all_input_nodes, values, strict=True):
            source.meta["val"] = value if has_complex(value) else None
        aliases = _mapped(lambda x: x.alias if type(x) is StandIn else x, values)
        results = self.translator.run(module, aliases)
        try:
            self._refusals.raise_if_any()
        except UnsupportedError as error:
            raise Refusal(str(error).splitlines()[1].strip()) from None
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        device = kwargs.get("device") or next((x.device for x in operands if not x.is_cpu), _CPU)
        if isinstance(example, torch.Tensor):
            return StandIn(results, example, device)
        return type(example)(StandIn(*pair, device) for pair in zip(results, example, strict=True))


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        self._handle = handle

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return self._handle(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._handle(op, args, kwargs or {})


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Several times as quick as torch's `tree_map`."""
    if type(nest) in (list, tuple):
        return type(nest)([_mapped(function, x) for x in nest])
    if type(nest) is dict:
        return {key: _mapped(function, x) for key, x in nest.items()}
    return function(nest)


def _leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, nest)
    return found


def _described(x: Any) -> Any:
    return _Description(x.shape, x.stride(), x.dtype) if type(x) is StandIn else x


def _inferred(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The results on the meta device. Layers are much alike, so most are known."""
    if (key := repr((op, args, kwargs, torch.get_default_dtype()))) not in _examples:
        if len(_examples) > 10_000:
            _examples.clear()
        args, kwargs = _mapped(_on_meta, (args, dict(kwargs)))
        if any(slot.name == "device" for slot in op._schema.arguments):
            kwargs["device"] = "meta"
        try:
            _examples[key] = op(*args, **kwargs)
        except NotImplementedError:
            raise Refusal(str(op)) from None
    return _examples[key]


class _Description(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_examples: dict[str, Any] = {}


def _on_meta(x: Any) -> Any:
    if type(x) is not _Description:
        return x
    return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="meta")


@functools.cache
def _operands_of(op: OpOverload) -> set[str]:
    """The arguments that may be scalars of the graph."""
    kinds = "Tensor", "number", "float", "Optional[number]"
    return {slot.name for slot in op._schema.arguments if str(slot.type) in kinds}


@functools.cache
def _module_of(op: OpOverload, count: int, names: tuple[str, ...]) -> tuple[Any, fx.Node]:
    """A graph of this one operator, whose inputs are all of its arguments."""
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{i}") for i in range(count + len(names))]
    keywords: dict[str, Any] = dict(zip(names, inputs[count:], strict=True))
    graph.output(node := graph.call_function(op, tuple(inputs[:count]), keywords))
    node.meta["nn_module_stack"] = {"": ("optimizer", "step")}  # Reports name it so.
    return fx.GraphModule({}, graph), node
