"""Profiles each kernel of a V100 export by the cycle model. Needs nvdisasm 12 and g++, and no GPU."""

import argparse
from pathlib import Path

from benchmarks.cycles.model import describe, machine_of, programs, simulate, walk_blocks
from gputune.exports.folder import read_folder

parser = argparse.ArgumentParser(prog="python -m benchmarks.cycles", description=__doc__)
parser.add_argument("folder", type=Path, help="from `gputune export`")
parser.add_argument(
    "--set", type=machine_of, default="", metavar="NAME=VALUE,...", help="changes the model's constants"
)
parser.add_argument("--hot", type=int, default=4, metavar="N", help="how many instructions to name")
options = parser.parse_args()
for entry in read_folder(options.folder).entries:
    assert entry.cubin is not None
    for program in programs(entry.kernel, entry.cubin):
        print(program.launch.entry, describe(simulate(*walk_blocks(program), options.set), options.hot), sep="\n")
