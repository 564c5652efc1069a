"""Running this checkout's programs, whether or not it is installed."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOUR = "tests/project/test_every_launch.py"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]


def environment(**more: str) -> dict[str, str]:
    folders = (
        ROOT / name for name in (".", "adapters", "examples", "benchmarks", "tools/gpu_report")
    )
    path = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)} | more
