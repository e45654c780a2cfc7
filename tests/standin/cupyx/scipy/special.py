import cupy

from gputune.templates import reference


def erf(x):
    return cupy._operation(reference.erf, x)
