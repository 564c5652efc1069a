"""Where one thread has all of an element's terms, it stores their total in the caller's array."""

import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch

from adbridge import Spec
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.modes import PULLBACK
from adbridge.compiler._runtime.fit import Form
from adbridge.compiler._runtime.plan import ZERO, Origin
from cuda_ops import op_from, plan_of
from forcing import as_if_large
from frameworks import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]

ROWS, WIDTH = 2, 75
TYPES = {np.float64: "double", np.float16: "__half", ml_dtypes.bfloat16: "__nv_bfloat16"}
LOOPS = {
    "int": "for (int j = START; j < END; j += 32) { const T* p = x + blockIdx.x * n + j;",
    "long": "for (long j = START; j < END; j += 32) { const T* p = row + j;",
    "pointer": "for (const T* p = row + START; p < row + END; p += 32) { const int j = p - row;",
    "steps": "for (int k = 0; START + 32 * k < END; k++) "
    "{ const int j = START + 32 * k; const T* p = row + j;",
}


class Pass(NamedTuple):
    loop: str = "int"
    skipped: int = 0
    """Elements at the row's start."""
    end: str = "n"
    has_test: bool = False
    is_mirrored: bool = False

    def code(self, statement):
        head = LOOPS[self.loop].replace("START", f"(t + {self.skipped})").replace("END", self.end)
        own = "row[n - 1 - j]" if self.is_mirrored else "*p"
        return f"{head} {'if (j % 3)' * self.has_test} {{ const A v = {own}; {statement}; }} }}"

    def seen(self, x, ends):
        j = torch.arange(WIDTH)
        mask = (j >= self.skipped) & (j < ends[self.end]) & ((j % 3 > 0) | (not self.has_test))
        return x.flip(1) if self.is_mirrored else x, mask


def check(passes, xp, dtype=np.float64, m=WIDTH, copies=1):
    """Two sums over a row, and a pass that writes it. With `copies`, several warps do the same."""
    source = f"""#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    using T = {TYPES[dtype]}; using A = {"double" if dtype is np.float64 else "float"};
    __device__ A total(A x) {{
      for (int by = 16; by; by /= 2) x += __shfl_xor_sync(~0u, x, by);
      return x / {WIDTH};
    }}
    __global__ void k(const T* x, T* y, int n, int m) {{
      const int t = threadIdx.x; const T* row = x + blockIdx.x * n; A a = 0, b = 0;
      {passes[0].code("a += v")} a = total(a);
      {passes[1].code("b += (v - a) * (v - a)")} b = total(b);
      {passes[2].code("y[blockIdx.x * n + j] = (v - a) / sqrt(b + 1)")}
    }}"""
    op = op_from(source, grid=ROWS, block=(32, copies), values={"n": WIDTH, "m": m})

    def reference(x):
        (u, one), (v, two), (w, three) = (own.seen(x, {"n": WIDTH, "m": m}) for own in passes)
        a = (u * one).mean(1, keepdim=True)
        return (w - a) / (((v - a).square() * two).mean(1, keepdim=True) + 1).sqrt() * three

    x, g = np.random.default_rng(0).normal(size=(2, ROWS, WIDTH)).astype(dtype)
    expected = torch.func.vjp(reference, torch.tensor(x.astype(float)))[1]
    found = op.vjp_op(xp.array(x), cotangent := xp.array(g)).get().astype(float)
    tolerance = 1e-9 if dtype is np.float64 else float(ml_dtypes.finfo(dtype).eps)
    assert_close(found, expected(torch.tensor(g.astype(float)))[0], tolerance)
    assert cotangent.get().tobytes() == g.tobytes()
    return plan_of(op, x)


def is_stored(planned):
    return Form.STORED in dict(planned.fit.forms).values()


@pytest.mark.parametrize("dtype", TYPES)
def test_a_norm_stores_its_gradient_and_needs_no_scratch(dtype, cupy):
    planned = check([Pass("int"), Pass("long"), Pass("steps")], cupy, dtype)
    assert is_stored(planned)
    assert {x.origin for x in planned.plan.entries if x.spec} == {Origin.BUFFER}


@pytest.mark.parametrize("m", [WIDTH, WIDTH - 1])
def test_only_a_launch_knows_whether_two_loops_are_equally_long(m, cupy):
    assert is_stored(check([Pass(end="m"), Pass(), Pass()], cupy, m=m)) == (m == WIDTH)


def test_a_cotangent_that_two_threads_could_take_is_not_read_twice(cupy):
    assert not check([Pass()] * 3, cupy, copies=2).fit.sums_fuse


def check_random_passes(seed, xp):
    choose = random.Random(seed)

    def rarely(one, other):
        return other if choose.random() < 0.15 else one

    passes = [
        Pass(
            choose.choice([*LOOPS]),
            rarely(0, choose.choice([1, 32])),
            *(rarely("n", "m"), rarely(False, True), rarely(False, True)),
        )
        for _ in range(3)
    ]
    sizes = choose.choice([WIDTH, 64, 70, 0]), rarely(1, 2)
    return is_stored(check(passes, xp, choose.choice([*TYPES]), *sizes))


@pytest.mark.parametrize("seed", range(4))
def test_random_passes(seed, cupy):
    check_random_passes(seed, cupy)


def test_a_gather_stores_halves_and_zeroes_only_what_it_leaves_out(cupy):
    source = """#include <cuda_fp16.h>
    __global__ void k(const __half* x, __half* y, int step) {
      const int i = threadIdx.x;
      y[i] = (float)x[step * i] + 2 * (float)x[step * (i + 1)];
    }"""
    x, g = np.ones(66, np.float16), np.arange(32, dtype=np.float16)
    for step in 1, 2:
        op = op_from(source, out=lambda x: Spec(32, x.dtype), block=32, values={"step": step})
        expected = np.zeros(66)
        expected[: 33 * step : step] = np.convolve(g, [1, 2])
        with as_if_large():
            assert_close(op.vjp_op(cupy.array(x), cupy.array(g)).get(), expected, 0)
            invocation = definition_of(op).implementation.invocation([x], {})
            places = invocation.all_positions(PULLBACK)
            (planned,) = invocation.gpu_plans(PULLBACK, places, 90, zero_results=True)
        assert planned.gathers
        assert {x.origin for x in planned.plan.entries if x.spec} == {Origin.BUFFER}
        assert any(x.fill == ZERO for x in planned.plan.entries) == (step == 2)
