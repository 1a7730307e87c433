"""Reading an ONNX file and its tensors. Nothing in a file is taken on trust."""

from __future__ import annotations

import io
import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper

from pullback.backends.runtime.damage import LFS_START, stranger
from pullback.compiler.frontends.onnx.scoping import bodies
from pullback.compiler.frontends.onnx.soundness import require_sound
from pullback.ir import Array, DType, limits, types
from pullback.ir.errors import ArgumentError, FileError, LimitError, UnsupportedError

_DTYPES: dict[int, DType] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in types.DTYPES
}


class Source:
    """A sound model, and the file that it came from, if any."""

    def __init__(self, model: onnx.ModelProto, path: Path | None = None) -> None:
        self.model, self.path = model, path
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        require_sound(model, self.functions)

    def external_files(self) -> set[Path]:
        """Those in which the model keeps tensors, whether or not anything uses the tensors."""
        dense: list[TensorProto] = []
        sparse: list[onnx.SparseTensorProto] = []
        for body in bodies(self.model.graph, *self.model.functions):
            if isinstance(body, onnx.GraphProto):
                dense += body.initializer
                sparse += body.sparse_initializer
            for attribute in (attribute for node in body.node for attribute in node.attribute):
                dense += (attribute.t, *attribute.tensors)
                sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
        dense += (part for tensor in sparse for part in (tensor.values, tensor.indices))
        names = {x.value for tensor in dense for x in tensor.external_data if x.key == "location"}
        # A damaged name is left for `array` to refuse.
        sound = [name for name in names if isinstance(name, str) and "\0" not in name]
        return {self.path.parent / name for name in sound} if self.path else set()

    def array(self, tensor: TensorProto) -> Array:
        dtype = dtype_of(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"expected sizes of at least 0, got {list(tensor.dims)}")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            _require_all_data(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ArgumentError(f"the tensor {tensor.name!r} is damaged: {error}") from None
        except FileError:
            raise
        except OSError as error:
            raise FileError(f"cannot read the data of {tensor.name!r}: {error.strerror}") from None

    def _external(self, tensor: TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        what = f"the external data of {tensor.name!r}"
        if self.path is None:
            raise ArgumentError(f"{what} is not loaded; pass the model's path, or load it first")
        file = Path(os.path.realpath(self.path.parent / location))
        # A download cache links the model and its data into one other folder, which is as good.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if Path(location).is_absolute() or not any(map(file.is_relative_to, folders)):
            raise FileError(f"{what} lies outside the model's folder, at {location!r}")
        if not file.is_file():
            raise FileError(f"{what} is missing: there is no file {self.path.parent / location}")
        with file.open("rb") as opened:
            if opened.read(len(LFS_START)) == LFS_START:
                raise FileError(f"{what}, {location!r}, is {stranger(opened)}")
        length = math.prod(tensor.dims) * dtype.itemsize
        if int(entries.get("length", length)) != length:
            raise ValueError(f"expected {length} bytes of external data, got {entries['length']}")
        if not 0 <= offset <= (size := file.stat().st_size) - length:
            raise FileError(
                f"{what} is truncated: expected {length} bytes from offset {offset} of "
                f"{location!r}, which has {size}"
            )
        if not length:
            return np.empty(tensor.dims, dtype)
        return np.asarray(np.memmap(file, dtype, "r", offset, tuple(tensor.dims)))


def _require_all_data(tensor: TensorProto, dtype: DType) -> None:
    count, unit = math.prod(tensor.dims), "elements"
    if tensor.HasField("raw_data"):
        count, unit, stored = count * dtype.itemsize, "bytes", len(tensor.raw_data)
    else:
        stored = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    if stored != count:
        raise ValueError(f"expected {count} {unit} for {dtype}{list(tensor.dims)}, got {stored}")


def read(model: onnx.ModelProto | str | os.PathLike[str]) -> Source:
    """External data stays on disk until it is used."""
    if isinstance(model, onnx.ModelProto):
        return Source(model)
    try:
        data = Path(model).read_bytes()
    except OSError as error:
        raise FileError(f"cannot read the file: {error.strerror}") from error
    if not data or data.startswith(LFS_START):
        raise FileError(f"expected an ONNX model, got {stranger(io.BytesIO(data))}")
    try:
        parsed = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            # protobuf's own limit lies just beyond.
            raise LimitError(
                f"expected at most {limits.NESTING.most} {limits.NESTING.unit}, got more"
            ) from None
        raise FileError("expected an ONNX model, got a truncated file or another format") from None
    return Source(parsed, Path(model))


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"with the element type {name}")
    return _DTYPES[code]
