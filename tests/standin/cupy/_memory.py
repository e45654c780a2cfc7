"""Memory as queued work sees it: by address, which keeps nothing alive."""

import weakref
from types import SimpleNamespace

import numpy as np

foreign = {}  # another library's tensors, by address: their bytes, and a function that says whether they still exist


class Freed(Exception):
    pass


class Borrowed:
    """An array, or the address of a foreign tensor."""

    def __init__(self, value):
        if isinstance(value, int):
            nbytes, self._alive = foreign[value]
            interface = {"data": (value, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        else:
            owner = value
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            alive, interface = weakref.ref(owner), value.__array_interface__
            self._alive = lambda: alive() is not None
        self._view = np.asarray(SimpleNamespace(__array_interface__=interface))
        if not isinstance(value, int):
            self._view = self._view.view(value.dtype)  # the interface cannot spell bfloat16

    def get(self):
        if not self._alive():
            raise Freed("the memory was freed")
        return self._view


def mapped(function, kind, value):
    """Applies the function to each `kind` in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, kind, item) for item in value)
    return function(value) if isinstance(value, kind) else value


def returned(values):
    return mapped(Borrowed.get, Borrowed, values)
