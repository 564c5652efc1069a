"""`python -m adbridge`."""

import argparse
import sys

from ._base.errors import Error
from ._commands import check, doctor


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m adbridge")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="check a module's ops on their samples").add_argument(
        "module"
    )
    commands.add_parser("doctor", help="show what works on this machine")
    options = parser.parse_args()
    try:
        if options.command == "check":
            sys.exit(0 if check(options.module) else 1)
        doctor()
    except (Error, ModuleNotFoundError) as error:
        sys.exit(f"adbridge: {error}")


if __name__ == "__main__":
    main()
