"""A library for C, through ctypes."""

import ctypes

import numpy as np

OK, ARGUMENT, DATA, FILE, PROCESSOR, SYSTEM, UNSUPPORTED = range(7)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.c_int64 * 8),
        ("data", ctypes.c_void_p),
    )


class Library:
    """Each method returns a status, and leaves any `message`."""

    def __init__(self, folder):
        self.folder, self._library = folder, ctypes.CDLL(folder / "libmodel.so")
        self._model, self._error = ctypes.c_void_p(), ctypes.create_string_buffer(512)

    @property
    def message(self):
        return self._error.value.decode()

    def open(self, largest, threads=3, file="model.safetensors"):
        self.close()
        arguments = bytes(self.folder / file), ctypes.byref(ctypes.c_int64(largest)), threads
        return self._library.model_open(ctypes.byref(self._model), *arguments, self._error)

    def open_bytes(self, content, largest):
        self.close()
        arguments = content, ctypes.c_size_t(len(content)), ctypes.byref(ctypes.c_int64(largest)), 1
        return self._library.model_open_bytes(ctypes.byref(self._model), *arguments, self._error)

    def run(self, **arrays):
        return self.call("run", **arrays)

    def call(self, entry_point, /, **arrays):
        codes = {"int64": 5, "float32": 10, "float64": 11, "float16": 12, "bfloat16": 13}
        described = [
            Tensor(name.encode(), codes[x.dtype.name], x.ndim, x.shape, x.ctypes.data)
            for name, x in arrays.items()
        ]
        tensors = (Tensor * len(arrays))(*described)
        return self.apply(entry_point, tensors, len(arrays))

    def apply(self, function, *arguments):
        return self._library[f"model_{function}"](self._model, *arguments, self._error)

    def step(self, x, y, entry_point="run"):
        loss = np.empty(())
        status = self.call(entry_point, loss=loss, input=x.numpy(), target=y.numpy())
        assert status == OK, self.message
        return loss.item()

    def predict(self, x, *shape):
        output = np.empty((len(x), *shape), x.numpy().dtype)
        assert self.call("predict", input=x.numpy(), output=output) == OK, self.message
        return output

    def find(self, name, dtype):
        """The model's own memory."""
        found = Tensor()
        arguments = name.encode(), ctypes.byref(found), self._error
        assert self._library.model_find(self._model, *arguments) == OK
        pointer = ctypes.cast(found.data, ctypes.POINTER(np.ctypeslib.as_ctypes_type(dtype)))
        return np.ctypeslib.as_array(pointer, found.shape[: found.rank])

    def save(self, file):
        return self._library.model_save(self._model, bytes(self.folder / file), self._error)

    def load(self, file):
        return self.apply("load", bytes(self.folder / file))

    def discard(self):
        return self._library.model_discard(self._model)

    def close(self):
        self._library.model_close(self._model)
        self._model.value = None
