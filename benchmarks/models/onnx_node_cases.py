"""All the onnx package's node cases through `lib.model`: how many are right, wrong or refused."""

import argparse
import collections
import json
import tempfile
import warnings
from pathlib import Path


def main() -> None:
    from node_cases import node_cases, verdict

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runner", default="offline")
    parser.add_argument("--folded", action="store_true", help="with all inputs as constants")
    parser.add_argument("--json", type=Path, help="gets each case's verdict and reason")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.onnx")
        found = {case.name: verdict(case, path, arguments.runner, arguments.folded) for case in node_cases()}
    if arguments.json:
        arguments.json.write_text(json.dumps(found, indent=1))
    for name, (kind, reason) in found.items():
        if kind == "wrong":
            print(f"{name}: {reason}")
    counts = collections.Counter(kind for kind, _ in found.values())
    print(
        f"{len(found)} cases:",
        ", ".join(f"{counts[kind]} {kind}" for kind in ("right", "rounding", "wrong", "refused")),
    )


if __name__ == "__main__":
    main()
