"""A strict stand-in for CuPy, for machines with no GPU. It computes with NumPy.

It raises on every implicit conversion to the host, and on any operation that mixes its arrays with NumPy's. `get` is
the only way to read a value, and is counted, since on a GPU it waits for all pending work.
"""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np

synchronizations = []


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self._values = np.asarray(values)

    def get(self):
        synchronizations.append(self.shape)
        return self._values.copy()

    def _refuse_conversion(self, *args, **kwargs):
        raise TypeError("implicit conversion of a GPU array to the host")

    __array__ = __bool__ = __float__ = __int__ = __index__ = item = tolist = tobytes = _refuse_conversion

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _call(ufunc, *args, **kwargs) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        return _call(function, *args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._values, name)
        return partial(_call, value) if callable(value) else _wrap(value)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return _wrap(self._values[_unwrap(index, is_index=True)])

    def __setitem__(self, index, values):
        self._values[_unwrap(index, is_index=True)] = _unwrap(values)


def _unwrap(value, is_index=False):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was mixed with GPU arrays")
    if isinstance(value, list | tuple):
        return type(value)(_unwrap(item, is_index) for item in value)
    if is_index and isinstance(value, ndarray) and value.dtype == bool:
        raise TypeError("a boolean index makes the host wait for the size of the result")
    return value._values if isinstance(value, ndarray) else value


def _wrap(value):
    if isinstance(value, tuple):
        return tuple(map(_wrap, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


def _call(function, *args, **kwargs):
    return _wrap(function(*_unwrap(args), **{key: _unwrap(value) for key, value in kwargs.items()}))


def array(values, dtype=None):
    return ndarray(np.array(values._values if isinstance(values, ndarray) else values, dtype))


def asarray(values, dtype=None):
    return values if isinstance(values, ndarray) and dtype is None else array(values, dtype)


class _Namespace:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return partial(_call, value) if callable(value) else _Namespace(value)


def _get_device():
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return SimpleNamespace(mem_info=(8 * 2**30, 8 * 2**30))


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(_Namespace(np), name)


cuda = SimpleNamespace(Device=_get_device)
random = SimpleNamespace(Philox4x3210=np.random.Philox, Generator=lambda bits: _Namespace(np.random.Generator(bits)))
