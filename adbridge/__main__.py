"""`python -m adbridge`."""

import argparse
import subprocess
import sys

from ._errors import Error
from .compiler._deploy import set_up


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m adbridge")
    commands = parser.add_subparsers(dest="command", required=True)
    setup = commands.add_parser("setup-compiler", help="install Enzyme under Python 3.11")
    setup.add_argument("--python", help="that interpreter, if it is not python3.11 on the PATH")
    options = parser.parse_args()
    try:
        print(f"The compiler is ready, in {set_up(options.python)}")
    except (Error, subprocess.CalledProcessError) as error:
        sys.exit(f"adbridge: {error}")


if __name__ == "__main__":
    main()
