"""One random kernel's values and derivatives, against the oracle's."""

import itertools
import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np

import adbridge
from adbridge import tape
from adbridge.compiler._abi.jobs import Code, Variant
from adbridge.compiler._ops.invocation import Invocation
from adbridge.compiler._runtime.program import Program
from forcing import as_if_large, dropping_small_inputs, in_order, in_segments, saving_all
from mirror import interpreted
from printed import printed_pullback

from . import oracle
from .grammar import Kernel

MOST_THREADS = 40
FORMS = {"threads": (Variant.FASTEST, 1), "lanes": (Variant.LANES, 8)}
INTERPRETED, PRINTED = "PTX", "printed"
IN_REVERSE = PRINTED, "pullback", "hessian", "third in reverse"
HIGHER = "hessian", "hessian", "second", "third", "third in reverse"
SPECIAL = [0, 0, 1, -1, 0.5, 2, -1000, 1000]


class Launch:
    """Inputs on which the kernel is well conditioned, and what it must give."""

    def __init__(self, kernel, rng, block, n):
        self.n, self.block, self.grid, self.dtype = n, block, -(-n // block), kernel.dtype
        oracle.Dual.margin = 1e-9 if kernel.dtype == "float64" else 1e-4
        for _ in range(30):
            try:
                self.draw(kernel, rng)
                return
            except oracle.IllConditioned as error:
                failure = error
        raise failure

    def draw(self, kernel, rng):
        def floats(*arrays):
            return tuple(np.array(x, kernel.dtype) for x in arrays)

        n, wide = self.n, 2 * MOST_THREADS
        self.inputs = floats(
            rng.uniform(-1, 1, n), rng.choice(SPECIAL, n), rng.uniform(-1, 1, wide)
        )
        (self.fixed,), self.index = floats(rng.uniform(-1, 1, n)), rng.integers(0, 50, n, np.int32)
        self.u, self.v = (floats(*(rng.uniform(-1, 1, x.size) for x in self.inputs)) for _ in "uv")
        self.cotangents = floats(*(rng.uniform(-1, 1, size) for size in (wide, wide, n)))
        x, z, io = (
            [oracle.Dual(*map(float, parts)) for parts in zip(*arrays, strict=True)]
            for arrays in zip(self.inputs, self.u, self.v, strict=True)
        )
        outputs = {"io": io, "y": [oracle.dual(0)] * wide, "sums": [oracle.dual(0)] * n}
        given = {"fixed": [*map(oracle.dual, self.fixed)], "index": self.index.tolist()}
        oracle.run(kernel.program, {"x": x, "z": z} | given | outputs, n, self.grid, self.block)
        results = [oracle.dual(y) for array in outputs.values() for y in array]
        self.expected = {
            part: np.array([getattr(y, part) for y in results]) for part in oracle.Dual.__slots__
        }

    def require(self, what, found, expected, scale):
        tolerance = (1e-9 if self.dtype == "float64" else 2e-4) * (1 + scale)
        if not np.all(abs(found - expected) <= tolerance):
            error = np.max(abs(found - expected))
            raise AssertionError(f"{what}, in blocks of {self.block}: off by {error:.3g}")

    def compare(self, op, mode, xp):
        fixed, index = xp.asarray(self.fixed), xp.asarray(self.index)
        inputs, u, v, cotangents = (
            tuple(map(xp.asarray, arrays))
            for arrays in (self.inputs, self.u, self.v, self.cotangents)
        )

        def f(x, z, io):
            return op(x, z, fixed, index, io, n=self.n, pad=0.75, blocks=self.grid, size=self.block)

        def pullback(*inputs):
            return tape.vjp(f, *inputs)[1](cotangents)

        def one_by_one(*inputs):
            """With fewer gradients wanted, an op saves fewer inputs."""

            def alone(at):
                return tape.vjp(lambda x: f(*inputs[:at], x, *inputs[at + 1 :]), inputs[at])[1]

            return [alone(at)(cotangents)[0] for at in range(len(inputs))]

        def flat(arrays):
            return np.concatenate(
                [x.get() if hasattr(x, "get") else x for x in arrays], dtype=float
            )

        def hessian(*inputs):
            return tape.vjp(pullback, *inputs)[1](v)

        def along(direction, g):
            return lambda *x: tape.jvp(g, x, direction)[1]

        def as_printed(x, z, io):
            arrays = {"x": x, "z": z, "fixed": fixed, "index": index, "io": io}
            outputs = dict(zip(("io", "y", "sums"), cotangents, strict=True))
            arrays = {name: xp.zeros_like(y) for name, y in outputs.items()} | arrays
            static = {"n": self.n, "pad": 0.75, "blocks": self.grid, "size": self.block}
            found = printed_pullback(op, arrays, outputs, x, z, fixed, index, io, xp=xp, **static)
            return found["x"], found["z"], found["io"]

        g, part = {
            PRINTED: (as_printed, "u"),
            "value": (f, "value"),
            "pushforward": (along(u, f), "u"),
            "second": (along(v, along(u, f)), "uv"),
            "third": (along(v, along(v, along(u, f))), "uvv"),
            "pullback": (one_by_one if self.block % 2 else pullback, "u"),
            "hessian": (hessian, "uv"),
            "third in reverse": (lambda *x: tape.vjp(hessian, *x)[1](v), "uvv"),
        }[mode]
        found, expected = flat(g(*inputs)), self.expected[part]
        if mode in IN_REVERSE:  # compared along u, which no wrong term is normal to
            terms = flat(self.cotangents) * expected
            self.require(mode, found @ flat(self.u), terms.sum(), abs(terms).sum())
        else:
            self.require(mode, found, expected, abs(expected).max())


def op_of(kernel, checked):
    return adbridge.cuda_kernel(
        kernel.source,
        "k",
        inout="io",
        nondiff="fixed",
        out=lambda x, z, fixed, index, io: (io, io, x),
        grid=lambda *_, blocks: blocks,
        block=lambda *_, size: size,
        shared=40 * 20,
        checked=checked,
    )


@contextmanager
def in_forms(forms):
    """`forms` says which code each kind of derivative runs as. Gives the forms that really ran."""
    ran, original, for_cpu = set(), Program.cpu_code, Invocation.descriptor
    for_gpu = Program.compile_for_gpu

    def cpu_code(program, types, steps, form):
        if form.variant is Variant.CHECKED:
            return original(program, types, steps, form)
        variant, width = FORMS.get(forms[steps], FORMS["threads"])
        form = form._replace(variant=variant, width=width)
        code = original(program, types, steps, form)
        ran.update(["segments"] * bool(form.checkpoints))
        ran.update(["saving"] * bool(steps and program.instance(types, steps).saved_loops))
        ran.add("lanes" if code.lanes > 1 else "threads")
        ran.update(["full vectors"] * bool(form.unit and code.lanes > 1))
        return code

    def compile_for_gpu(program, types, steps, capability, threads, checkpoints, guards, *slots):
        ran.update(["segments"] * bool(checkpoints), ["handed over"] * len(slots))
        return for_gpu(program, types, steps, capability, threads, checkpoints, guards, *slots)

    def descriptor(invocation, mode, positions, zero_results):
        if forms[mode.steps] != INTERPRETED:
            return for_cpu(invocation, mode, positions, zero_results)

        def run(buffers):
            ran.add(INTERPRETED)
            for at, found in interpreted(invocation, mode, positions, buffers).items():
                buffers[at][...] = found

        return SimpleNamespace(run=run, plan=SimpleNamespace(code=Code(b"")))

    with (
        mock.patch.object(Program, "cpu_code", cpu_code),
        mock.patch.object(Program, "compile_for_gpu", compile_for_gpu),
        mock.patch.object(Invocation, "descriptor", descriptor),
    ):
        yield ran


def check(seed, xp=np, only=None, prints=False, make=Kernel):
    """Raises if anything differs. Gives the forms of code that ran on the CPU, which may
    be `only` one. With `prints`, the pullback's printed source is launched too."""
    kernel, choose, rng = make(seed), random.Random(f"forms {seed}"), np.random.default_rng(seed)
    launches = [
        Launch(kernel, rng, choose.choice([1, 3, 5]), 21),
        Launch(kernel, rng, choose.choice([8, 11, 32, 32, 40]), choose.choice([21, 24, 32])),
    ]
    steps = [key for n in range(4) for key in itertools.product(("vjp", "jvp"), repeat=n)]
    modes = "value", "pullback", "pushforward", choose.choice(HIGHER)
    op = op_of(kernel, checked=seed % 10 == 0 or None)  # that must raise no false alarm
    for launch in launches if prints or only == PRINTED else ():
        launch.compare(op, PRINTED, xp)
    if only == PRINTED:
        return {PRINTED}
    forms = ["threads", INTERPRETED, "lanes", "lanes"]
    with (
        in_forms({key: only or choose.choice(forms) for key in steps}) as ran,
        saving_all([None, 1, 8][seed % 3]) if make is not Kernel or seed % 2 else nullcontext(),
        dropping_small_inputs(),
        as_if_large() if choose.random() < 0.6 else nullcontext(),
        in_segments(choose.choice([1, 2, 3])) if choose.random() < 0.6 else nullcontext(),
        # As for a kernel with rules=, which the grammar does not have.
        in_order() if seed % 4 == 3 else nullcontext(),
    ):
        for mode in modes:
            for launch in launches:
                launch.compare(op, mode, xp)
    return ran
