"""Test and time adbridge on a GPU, and write one report. docs/gpu.md says how."""

import argparse
from pathlib import Path

import packing
import running


def main() -> None:
    parser = argparse.ArgumentParser(prog="python tools/gpu_report", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="make one file, for a machine with no compiler")
    pack.add_argument("--to", type=Path, default="gpu-pack.zip", help="default: %(default)s")
    pack.add_argument("--capability", type=int, default=90, help="the GPU's; default: %(default)s")
    pack.add_argument("--python", default="3.12", help="its version there; default: %(default)s")
    pack.add_argument("--triton", help="its version there, if that is not the one here")
    run = commands.add_parser("run", help="do the next part; repeat it until the report is whole")
    run.add_argument("--to", type=Path, default="gpu-report", help="a folder; default: %(default)s")
    run.add_argument("--minutes", type=float, default=9, help="for a part; default: %(default)s")
    run.add_argument("--workers", type=int, default=running.WORKERS, help="default: %(default)s")
    for command in pack, run:
        command.add_argument(
            "--tests",
            nargs="*",
            help="files or test ids; default: all, and a pack has the main ones",
        )
        command.add_argument("--benchmarks", nargs="*", default=running.BENCHMARKS, help="cases")
    options = vars(parser.parse_args())
    raise SystemExit((packing.pack if options.pop("command") == "pack" else running.run)(**options))


if __name__ == "__main__":
    main()
