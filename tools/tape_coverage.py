"""Counts the tape's functions, beside those that HIPS autograd differentiates and CuPy has."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from adbridge.tape._namespace import FUNCTIONS, canonical

MODULES = {
    "numpy": "cupy",
    "numpy.linalg": "cupy/linalg",
    "numpy.fft": "cupy/fft",
    "scipy.linalg": "cupyx/scipy/linalg",
    "scipy.special": "cupyx/scipy/special",
    "scipy.signal": "cupyx/scipy/signal",
    "scipy.ndimage": "cupyx/scipy/ndimage",
}
_ITS_OWN = "autograd.numpy", "autograd.scipy"
HEADER = "| Module | autograd | Of those, in CuPy | Of those, on the tape | All on the tape |"


def in_autograd(module: str) -> set[str]:
    """Its primitives that have a pullback, and the functions that it builds from them."""
    if not find_spec(f"autograd.{module}"):
        return set()
    own, rules = import_module(f"autograd.{module}"), import_module("autograd.core").primitive_vjps
    return {
        name
        for name, f in vars(own).items()
        if callable(f) and name[0] != "_" and name in vars(import_module(module))
        if f in rules or str(getattr(f, "__module__", "")).startswith(_ITS_OWN)
        if not isinstance(f, type)
    }


def in_cupy(folder: str) -> set[str]:
    """From its source, as some parts cannot be imported without CUDA's libraries."""
    spec = find_spec("cupy")
    assert spec
    assert spec.origin
    tree = ast.parse((Path(spec.origin).parents[1] / folder / "__init__.py").read_bytes())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return defined | {alias.asname or alias.name for node in imports for alias in node.names}


def on_the_tape(module: str) -> set[str]:
    prefix, names = module.partition(".")[2], vars(import_module(module))
    if module == "scipy.linalg":
        return {"solve_triangular"}
    if not prefix:
        return {name for name in names if canonical(name) in FUNCTIONS} | {"array", "asarray"}
    return {name for name in names if f"{prefix}.{name}" in FUNCTIONS}


def table() -> str:
    lines = [HEADER, "|---" * 5 + "|"]
    for module, folder in MODULES.items():
        theirs, ours = in_autograd(module), on_the_tape(module)
        wanted = theirs & in_cupy(folder)
        counts = (len(names) for names in (theirs, wanted, wanted & ours, ours))
        lines.append(f"| `{module}` | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
