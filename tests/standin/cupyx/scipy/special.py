import cupy
import numpy as np

from gputune.core import activation


def erf(x):
    return cupy._operation(lambda values: activation.erf(np, values), x)
