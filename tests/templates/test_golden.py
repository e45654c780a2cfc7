"""Names, launches and machine code, frozen for a spread of workloads and configs.

A refactoring leaves tests/data/golden.json as it is. After changing a kernel on purpose, write it again:

    PYTHONPATH=tests/helpers python tests/templates/test_golden.py
"""

import hashlib
import json
import struct

import pytest
from support import ROOT, compiled

PATH = ROOT / "tests/data/golden.json"
CASES = [json.loads(line.rstrip(",")) for line in PATH.read_text().splitlines()[1:-1]]


def machine_code(cubin):
    """A hash of the ELF file's executable sections. The rest also lists constants that nothing reads."""
    (start,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, start + index * size) for index in range(count))
    code = sorted(cubin[offset : offset + length] for flags, offset, length in sections if flags & 4)
    assert code
    return hashlib.sha256(b"".join(code)).hexdigest()[:16]


def observed(case):
    """A config of None stands for the default."""
    name, kernel, compiler, cubin = compiled(case["workload"], case["config"], case["target"])
    described = {key: kernel.to_dict()[key] for key in ("buffers", "launches")}
    seen = {"name": name, **described, "compiler": compiler, "cubin": machine_code(cubin)}
    return json.loads(json.dumps(seen))


@pytest.mark.long
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['name']} {case['target']}")
def test_the_kernel_is_the_same(case):
    seen = observed(case)
    assert [seen[key] for key in ("name", "buffers", "launches")] == [
        case[key] for key in ("name", "buffers", "launches")
    ]
    if seen["compiler"] != case["compiler"]:
        pytest.skip(f"the machine code is {case['compiler']}'s")
    assert seen["cubin"] == case["cubin"]


if __name__ == "__main__":
    PATH.write_text("[\n" + ",\n".join(json.dumps(case | observed(case)) for case in CASES) + "\n]\n")
