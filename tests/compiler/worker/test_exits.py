"""A `break` costs a pullback no tape: not for its test, and not for what advances after it."""

import numpy as np
import pytest
import torch

import adbridge
from cuda_ops import op_from
from referee import agrees, random


def until(x, stops):
    """The sum of each row's sines, before the first element that `stops`."""
    return (x.sin() * (stops.cumsum(1) == 0)).sum(1)


LOOPS = {
    "for (int j = 0; j < n; j++) { if (*x > 0.8) break; sum += sin(*x); x++; }": lambda x: until(
        x, x > 0.8
    ),
    "for (int j = 0; j < n; j++) { if ((far += x[j]) > 1) break; sum += sin(x[j]); }": lambda x: (
        until(x, x.cumsum(1) > 1)
    ),
    """bool done = false;
    for (int j = 0; j < n && !done; j++) {
      if (x[j] < -1) continue;
      if ((far += x[j]) > 1) { done = true; continue; }
      sum += sin(x[j]);
    }""": lambda x: until(kept := x * (x >= -1), kept.cumsum(1) > 1),
}
NOT_AN_EXIT = "for (int j = 0; j < n && far < 2; j++) if ((far += x[j]) < 0) sum += sin(x[j]);"


def op_with(loop):
    source = f"""__global__ void k(const double* x, double* y, int n) {{
      double sum = 0, far = 0; x += threadIdx.x * n; {loop} y[threadIdx.x] = sum; }}"""
    return op_from(source, out=lambda x: adbridge.Spec(32, np.float64), values={"n": 7}, block=32)


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS, ids=range(len(LOOPS)))
def test_nothing_is_saved(loop):
    op, x = op_with(loop), random(32, 7)
    agrees(op, LOOPS[loop], x, only=["pullback", "Hessian"])
    assert "it saves: nothing" in adbridge.explain(op, x.numpy())


def test_a_test_that_does_not_end_its_loop_is_saved():
    def reference(x):
        has_ended = torch.cat([0 * x[:, :1], x.cumsum(1)[:, :-1]], 1) >= 2
        return until(x * (x.cumsum(1) < 0), has_ended)

    agrees(op := op_with(NOT_AN_EXIT), reference, x := random(32, 7), only=["pullback"])
    assert "it saves: nothing" not in adbridge.explain(op, x.numpy())
