"""The `__main__.py` of a pack. It unpacks the rest, and does the report's next part."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

with tempfile.TemporaryDirectory(prefix="adbridge-") as folder:
    with zipfile.ZipFile(sys.path[0]) as archive:
        archive.extractall(folder)
    # The machine's own packages come first.
    path = [*sys.path[1:], str(Path(folder, "packages"))]
    given = {"PYTHONPATH": os.pathsep.join(path), "ADBRIDGE_CACHE": str(Path(folder, "cache"))}
    command = [sys.executable, str(Path(folder, "source/tools/gpu_report")), "run", *sys.argv[1:]]
    status = subprocess.run(command, env=os.environ | given).returncode
sys.exit(status)
