"""`python -m adbridge`."""

import argparse
import subprocess
import sys

from ._base.errors import Error
from ._commands import check, doctor
from .compiler._driver.set_up import set_up


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m adbridge")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="check a module's ops on their samples").add_argument(
        "module"
    )
    commands.add_parser("doctor", help="show what works on this machine")
    setup = commands.add_parser("setup-compiler", help="install Enzyme under Python 3.11")
    setup.add_argument("--python", help="that interpreter; default: python3.11, or uv's")
    setup.add_argument("--if-needed", action="store_true", help="do nothing if Enzyme is there")
    options = parser.parse_args()
    try:
        if options.command == "check":
            sys.exit(0 if check(options.module) else 1)
        elif options.command == "doctor":
            doctor()
        else:
            print(f"The compiler is ready, in {set_up(options.python, options.if_needed)}")
    except (Error, ModuleNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"adbridge: {error}")


if __name__ == "__main__":
    main()
