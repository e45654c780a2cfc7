"""The main loop that every matrix product shares, and the kinds of multiply that it runs on."""

from gputune.templates.cores import simt, tensor

CORES = (simt.SIMT, tensor.WMMA, tensor.VOLTA, tensor.MMA)
