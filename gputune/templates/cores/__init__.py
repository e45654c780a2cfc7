"""The main loop that every matrix product shares, and the kinds of multiply that it runs on."""

from gputune.templates.cores import simt, tensor

CORES = (tensor.VOLTA, tensor.MMA, tensor.WMMA, simt.SIMT)  # fastest first
