"""`python main.py FOLDER` does the job in FOLDER/job.json, and leaves the answer beside it."""

import gc
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path


def main(folder: Path) -> None:
    # Loaded by path: importing it as part of adbridge would need NumPy in this interpreter.
    spec = importlib.util.spec_from_file_location("worker", Path(__file__).with_name("__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules["worker"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    job = json.loads((folder / "job.json").read_bytes())
    try:
        answer = importlib.import_module(f"worker.{job['task']}").run(job, folder)
    except package.Refusal as refusal:
        answer = {"refusal": str(refusal), "kind": type(refusal).__name__}
    except ModuleNotFoundError as error:
        answer = {"missing": error.name}
    (folder / "answer.json").write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    gc.disable()  # the process is brief
    main(Path(sys.argv[1]))
    os._exit(0)  # taking two copies of LLVM down would add a tenth to the time
