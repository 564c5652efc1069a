"""Wrote the files beside it, with the release at commit f5b19fb. They stand for what users have
stored, so they are never written again: a new format gets a folder of its own.

    cd / && PYTHONPATH=$OLD:$OLD/adapters:$OLD/tests python $THIS_FILE
"""

import importlib
import pickle
from pathlib import Path

import numpy as np
import torch

import adbridge
from adbridge import rules
from styles import difference, ramp, square

MODULES = "adapter compiler foreign jacobians registry rules tape tape.extend testing".split()
SOURCE = """template <class T>
__global__ void scale(const T* x, T* y, T s) { y[threadIdx.x] = s * x[threadIdx.x]; }"""


class Model(torch.nn.Module):
    """A static value, a linear op, a derivative op and a built-in rule."""

    def forward(self, x):
        root = rules.cholesky(torch.diag(x * x)).diagonal()
        return difference(ramp(x, x, start=2)), square.vjp_op(x, x), root


def public_names():
    """Each public name that pickles, under its path."""
    found = {}
    adapters = "adbridge_cupy", "adbridge_jax", "adbridge_torch"
    for path in "adbridge", *(f"adbridge.{name}" for name in MODULES), *adapters:
        module = importlib.import_module(path)
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                found[path, name] = pickle.dumps(value)
    return found


def main(folder):
    launched = adbridge.kernel(SOURCE, "scale")
    launched(np.ones(2), np.empty(2), 3.0, grid=1, block=2)
    stored = {
        "op": square,
        "vjp_op": square.vjp_op,
        "linear": difference.T,
        "built_in_rule": rules.cholesky,
        "spec": adbridge.Spec((2, 3), "float32"),
        "error": adbridge.NoRuleError("square has no pushforward"),
        "pattern": adbridge.Banded(1, 2),
        "kernel": adbridge.kernel(SOURCE, "scale"),
        "launched_kernel": launched,
        "public_names": public_names(),
    }
    for name, value in stored.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    program = torch.export.export(Model(), (torch.ones(3, dtype=torch.float64),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    main(Path(__file__).parent)
