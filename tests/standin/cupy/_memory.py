"""Memory as queued work sees it: by address, which keeps nothing alive."""

import weakref
from types import SimpleNamespace

import numpy as np

_allocations = {}  # by address: their bytes, and a function that says whether they still exist


def register(address, nbytes, alive):
    """For each allocation whose address has been handed out. Says whether it is new."""
    if is_new := address not in _allocations or not _allocations[address][1]():
        for gone in [start for start, (_, exists) in list(_allocations.items()) if not exists()]:
            _allocations.pop(gone, None)
        _allocations[address] = nbytes, alive
    return is_new


def _allocation(address):
    """The bytes from the address to its end, and that function."""
    if address in _allocations and _allocations[address][1]():
        return _allocations[address]
    found = (
        (start + n - address, alive) for start, (n, alive) in list(_allocations.items()) if 0 <= address - start < n
    )
    return next(((nbytes, alive) for nbytes, alive in found if alive()), (0, lambda: False))


def owner_of(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class Freed(Exception):
    pass


class Borrowed:
    """An array, or an address."""

    def __init__(self, value):
        if isinstance(value, int):
            nbytes, self._alive = _allocation(value)
            interface = {"data": (value, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
        else:
            alive, interface = weakref.ref(owner_of(value)), value.__array_interface__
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
