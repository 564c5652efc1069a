"""Launches a printed pullback as its opening comment says, through `adbridge.kernel` or in Triton's
interpreter.
"""

import re

import numpy as np

import adbridge
from adbridge.compiler._abi.ttir import TYPES
from adbridge.compiler._driver.triton import function_in


def _in_triton(text, comment, arrays, cotangents):
    import interpreted_triton

    name, sizes = re.search(r"Launch (\w+) .*? here \((.*?)\)", comment).groups()
    function, grid = function_in(text, name), tuple(map(int, sizes.split(",")))
    shadows = {n: np.array(cotangents.get(n, np.zeros_like(x))) for n, x in arrays.items()}
    given = {n: np.array(x) for n, x in arrays.items()} | {f"d_{n}": x for n, x in shadows.items()}
    numbers = dict(re.findall(r"(\w+) = ([-\w.+]*\w)", comment))
    if "scratch:" in comment:
        numbers["scratch_bytes"] = int(re.search(r"(\d+) is enough", comment)[1])
        given["scratch"] = np.full(numbers["scratch_bytes"] * np.prod(grid), -1, np.int8)
    dtypes = {kind: dtype for dtype, kind in TYPES.items()}
    values = [
        interpreted_triton.tensor(f"*{TYPES[x.dtype.name]}", np.uint64(x.ctypes.data).tobytes())
        if (x := given.get(p.name)) is not None
        else interpreted_triton.tensor(
            p.annotation_type, np.array(float(numbers[p.name]), dtypes[p.annotation_type]).tobytes()
        )
        for p in function.params
    ]
    memory = {x.ctypes.data: x.tobytes() for x in given.values()}
    interpreted_triton.launch(function, grid, values, memory)
    return shadows


def printed_pullback(
    op, arrays, cotangents, *args, xp=np, checked=None, is_first_launch=True, **keywords
):
    """`arrays` has the kernel's arrays, and `cotangents` those of its outputs, by their printed
    names. Gives each `d_` array afterwards, by the name of its primal."""
    text = adbridge.compiler.pullback_source(op, *args, **keywords)
    comment = " ".join(text.partition("\n\n")[0].replace("//", "").replace("#", "").split())
    if text[0] == "#":
        return _in_triton(text, comment, arrays, cotangents)
    name, *sizes = re.search(r"Launch (\w+) .*? here \((.*?)\) and \((.*?)\)", comment).groups()
    grid, block = (tuple(map(int, size.split(","))) for size in sizes)
    given = {
        n: float({"True": 1, "False": 0}.get(x, x))
        for n, x in re.findall(r"(\w+) = ([-\w.+]*\w)", comment)
    }
    if found := re.search(r"shared_bytes: .*? here (\d+)", comment):
        given["shared_bytes"] = int(found[1])
    if "scratch:" in comment:
        each = given["scratch_bytes"] = int(
            (re.search(r"(\d+) is enough", comment) or [0, 1 << 16])[1]
        )
        given["scratch"] = xp.full(each * np.prod(grid + block), -1, np.int8)
    given |= {name: xp.array(x) for name, x in arrays.items()}
    listed = re.search(rf"void {name}\((.*?)\) {{", text, re.S)[1]
    parameters = [one.strip().rpartition(" ")[::2] for one in listed.split(",")]
    if "Launch it twice" in comment:
        given["is_first_launch"] = is_first_launch
    shadows = {
        n[2:]: xp.array(cotangents.get(n[2:], np.zeros_like(arrays[n[2:]])))
        for _, n in parameters
        if n not in given
    }
    values = (
        shadows[n[2:]]
        if n not in given
        else given[n]
        if "*" in kind or kind in ("float", "double")
        else int(given[n])
        for kind, n in parameters
    )
    launch = adbridge.kernel(text, name, checked=checked)
    launch(*values, grid=grid, block=block, shared=2 * given.get("shared_bytes", 0))
    if given.get("is_first_launch"):
        names = re.search(r"minima in (.*?)\. ", comment)[1].split(", ")
        arrays = arrays | {name: given[name] for name in names}
        return printed_pullback(
            op, arrays, cotangents, *args, xp=xp, is_first_launch=False, **keywords
        )
    return shadows
