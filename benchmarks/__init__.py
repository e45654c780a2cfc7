"""Run each from the checkout's root, as `python -m benchmarks.FOLDER.NAME`. They can import the tests' helpers."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
