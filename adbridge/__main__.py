"""`python -m adbridge`."""

import argparse
import sys
from pathlib import Path

from ._base.errors import Error
from ._commands import check, doctor
from .compiler._ops.pullback_source import derive


def _setting(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    return name, value if has_value else "1"


def _describe_derive(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="CUDA C++")
    parser.add_argument("entry", help="the name of a __global__ function in it")
    for flag, destination, form, meaning in [
        ("-D", "defines", "NAME[=VALUE]", "a macro"),
        ("-I", "include_dirs", "FOLDER", "where headers are"),
        (
            "--template",
            "template",
            "NAME=VALUE",
            "an argument; a type is float by default",
        ),
        ("--output", "outputs", "ARRAY", "by default, each pointer that is not const"),
        ("--inout", "inout", "ARRAY", "one that is read and written"),
        ("--nondiff", "nondiff", "ARRAY", "one that has no derivative"),
    ]:
        parser.add_argument(
            flag,
            dest=destination,
            type=_setting if "=" in form else str,
            action="append",
            default=[],
            metavar=form,
            help=meaning,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m adbridge")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="check a module's ops on their samples").add_argument(
        "module"
    )
    commands.add_parser("doctor", help="show what works on this machine")
    _describe_derive(commands.add_parser("derive", help="print a kernel's pullback as CUDA C++"))
    options = parser.parse_args()
    try:
        if options.command == "check":
            sys.exit(0 if check(options.module) else 1)
        if options.command == "derive":
            settings = dict(options.defines), dict(options.template), options.include_dirs
            print(derive(options.file, options.entry, *settings, vars(options)), end="")
        else:
            doctor()
    except (Error, ModuleNotFoundError) as error:
        sys.exit(f"adbridge: {error}")


if __name__ == "__main__":
    main()
