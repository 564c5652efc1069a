"""Pullbacks that run their long loops in segments, against PyTorch's own ops."""

import re

import numpy as np
import pytest
import torch

import adbridge
from adbridge import Spec
from adbridge._ops.op import definition_of
from forcing import as_if_large, in_segments
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow
STEPS, WIDTH = 11, 32


def scan_kernel(body, block=WIDTH, **options):
    source = f"""__global__ void k(const double* x, double* y, int steps) {{
      const int t = threadIdx.x, B = blockDim.x;
      {body}
    }}"""
    sizes = {"values": lambda x: {"steps": x.shape[0]}, "grid": 1, "block": block}
    return adbridge.cuda_kernel(source, "k", **{"out": lambda x: x} | sizes | options)


def scan(step, start=0.5):
    def reference(x):
        rows = [torch.full_like(x[0], start)]
        for row in x:
            rows.append(step(rows[-1], row))
        return torch.stack(rows[1:])

    return reference


def with_checkpoints(op):
    """Whether the pullback took them on the CPU, and as PTX."""
    program = definition_of(op).implementation.program
    cpu = any(form.checkpoints for *_, form in program._cpu_codes)
    return cpu, any(checkpoints for *_, checkpoints, _ in program._gpu_codes)


def two_loops(x):
    total = scan(lambda h, row: (h * row).sin() + 1)(x)[-1]
    return scan(lambda h, row: (h + total * row).tanh())(x)


def until_large(x):
    sums = (x * x).cumsum(0)
    return sums.sin() * (sums - x * x < 6)


def twice(x):
    h, rows = torch.full_like(x[0], 0.5), []
    for _ in range(2):
        gain = h.cos()
        for row in x:
            h = (h * row).sin() + gain
        rows.append(h := h * gain)
    return torch.cat([torch.stack(rows), 0 * x[2:]])


LOOP = "for (int s = 0; s < steps; s++)"
CASES = {
    "a number": (
        f"double h = 0.5; {LOOP} y[s * B + t] = h = sin(h * x[s * B + t]) + 1;",
        scan(lambda h, row: (h * row).sin() + 1),
    ),
    "a local array": (
        f"""double last[2] = {{0.5, 0.5}};
        {LOOP} y[s * B + t] = last[(s + t) % 2] = tanh(last[(s + t + 1) % 2] + x[s * B + t]);""",
        scan(lambda h, row: (h + row).tanh()),
    ),
    "shared memory with no barrier": (
        f"""__shared__ double last[32][2]; last[t][0] = last[t][1] = 0.5;
        {LOOP} y[s * B + t] = last[t][s % 2] = tanh(last[t][(s + 1) % 2] + x[s * B + t]);""",
        scan(lambda h, row: (h + row).tanh()),
    ),
    "shared memory that ends within a word": (
        f"""__shared__ char counts[7]; if (t < 7) counts[t] = 0; double h = 0.5;
        {LOOP} {{
          __syncthreads(); y[s * B + t] = h = sin(h + x[s * B + t] * (1 + counts[t % 7] - s));
          __syncthreads(); if (t < 7) counts[t]++;
        }}""",
        scan(lambda h, row: (h + row).sin()),
    ),
    "moving pointers": (
        f"double h = 0.5; x += t, y += t; {LOOP} *y = h = cos(h * *x), x += B, y += B;",
        scan(lambda h, row: (h * row).cos()),
    ),
    "shared memory": (
        f"""__shared__ double h[32]; h[t] = 0.5;
        {LOOP} {{
          __syncthreads(); const double next = sin(h[(t + 1) % B] * x[s * B + t]) + h[0] / 2;
          __syncthreads(); y[s * B + t] = h[t] = next;
        }}""",
        scan(lambda h, row: (h.roll(-1) * row).sin() + h[0] / 2),
    ),
    "a shuffle": (
        f"""double h = 0.5;
        {LOOP} y[s * B + t] = h = sin(__shfl_xor_sync(~0u, h, 1) + x[s * B + t]);""",
        scan(lambda h, row: (h[torch.arange(WIDTH) ^ 1] + row).sin()),
    ),
    "two loops": (
        f"""double total = 0.5, h = 0.5; {LOOP} total = sin(total * x[s * B + t]) + 1;
        {LOOP} y[s * B + t] = h = tanh(h + total * x[s * B + t]);""",
        two_loops,
    ),
    "a short loop around a long one": (
        f"""double h = 0.5;
        for (int again = 0; again < B / 16; again++) {{
          const double gain = cos(h);
          {LOOP} h = sin(h * x[s * B + t]) + gain;
          y[again * B + t] = h *= gain;
        }}""",
        twice,
    ),
    "a nest of three, with barriers": (
        f"""__shared__ double h[32]; h[t] = 0.5;
        for (int a = 0; a < B / 32; a++)
          for (int b = 0; b < B / 16; b++)
            {LOOP} {{
              __syncthreads(); const double next = sin(h[(t + 1) % B] * x[s * B + t]) + 1;
              __syncthreads(); h[t] = next;
              if (b) y[s * B + t] = next;
            }}""",
        lambda x: scan(lambda h, row: (h.roll(-1) * row).sin() + 1)(x.repeat(2, 1))[len(x) :],
    ),
    "an early exit": (
        f"""double sum = 0;
        {LOOP} {{
          sum += x[s * B + t] * x[s * B + t], y[s * B + t] = sin(sum);
          if (sum >= 6) break;
        }}""",
        until_large,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_state_that_outlives_a_segment(case):
    """Those with barriers or shuffles run one thread at a time; `mirror` runs each as PTX."""
    body, reference = CASES[case]
    with in_segments(4):
        agrees(op := scan_kernel(body), reference, random(STEPS, WIDTH), only=["pullback"])
    assert with_checkpoints(op) == (True, True)


@pytest.mark.parametrize(
    "case", ["a local array", "shared memory", "two loops", "a short loop around a long one"]
)
def test_a_second_derivative_takes_them_too(case):
    body, reference = CASES[case]
    op, x, w, v = scan_kernel(body), *(random(STEPS, WIDTH, seed=seed) for seed in range(3))

    def products(f):
        """The Hessian's with `v`, and the Jacobian's."""
        return torch.func.vjp(lambda x, w: torch.func.vjp(f, x)[1](w), x, w)[1]((v,))

    with in_segments(4), as_if_large():
        assert_close(products(op), products(reference))
    forms = definition_of(op).implementation.program._cpu_codes
    assert ("vjp", "jvp") in {steps for _, steps, form in forms if form.checkpoints}


@pytest.mark.not_mirrored("only the CPU's code differs")
@pytest.mark.parametrize("case", ["shared memory", "shared memory with no barrier", "a shuffle"])
def test_threads_that_meet_in_lanes(case):
    body, reference = CASES[case]
    with in_segments(4), as_if_large():
        agrees(op := scan_kernel(body), reference, random(STEPS, WIDTH), only=["pullback"])
    assert with_checkpoints(op)[0]


def uneven(counts):
    """Thread `t` takes `counts(t)` steps, and then its neighbour's result."""

    def reference(x):
        h = torch.full_like(x[0], 0.5)
        for s in range(2 * STEPS):
            is_taken = s % STEPS < counts(torch.arange(WIDTH))[s // STEPS]
            h = torch.where(is_taken, (h * x[s % STEPS]).sin() + 1, h)
        return torch.cat([(h * h[torch.arange(WIDTH) ^ 1])[None], 0 * x[1:]])

    return reference


STEP = "h = sin(h * x[s * B + t]) + 1"
UNEVEN = {
    "an inner loop's length": (
        f"for (int a = 0; a < B / 16; a++) for (int s = 0; s <= steps - 1 - t % 7; s++) {STEP};",
        lambda t: (STEPS - t % 7, STEPS - t % 7),
    ),
    "an inner loop that some skip": (
        f"for (int a = 0; a < B / 16; a++) if (a || t % 3) {LOOP} {STEP};",
        lambda t: (STEPS * (t % 3 > 0), STEPS + 0 * t),
    ),
    "an exit that only some test": (
        f"{LOOP} {{ {STEP}; if (t % 3) {{ y[B + t] = 0; if (s == B / 16) break; }} }}",
        lambda t: (torch.where(t % 3 > 0, 3, STEPS), 0 * t),
    ),
}


@pytest.mark.parametrize("case", UNEVEN)
def test_threads_that_leave_a_loop_at_different_times_still_meet_at_a_shuffle(case):
    loops, counts = UNEVEN[case]
    op = scan_kernel(f"double h = 0.5; {loops} y[t] = h * __shfl_xor_sync(~0u, h, 1);")
    with in_segments(2):
        agrees(op, uneven(counts), random(STEPS, WIDTH), only=["pullback"])


def test_an_inout_is_still_there_for_an_earlier_segment():
    op = adbridge.cuda_kernel(
        f"""__global__ void k(const double* x, double* state, int steps) {{
          double h = state[threadIdx.x];
          {LOOP} h = sin(h * x[s * 32 + threadIdx.x]) + h / 2;
          state[threadIdx.x] = h;
        }}""",
        "k",
        inout="state",
        out=lambda x, state: state,
        values={"steps": STEPS},
        grid=1,
        block=WIDTH,
    )

    def reference(x, h):
        for row in x:
            h = (h * row).sin() + h / 2
        return h

    with in_segments(2):
        agrees(
            op, reference, random(STEPS, WIDTH), random(WIDTH, seed=1), only=["pullback", "Hessian"]
        )
    assert with_checkpoints(op) == (True, True)


def test_a_loop_that_reads_back_its_output_is_taped_whole():
    op = scan_kernel(f"{LOOP} y[s * B + t] = sin((s ? y[(s - 1) * B + t] : 0.5) + x[s * B + t]);")
    with in_segments(4):
        agrees(op, scan(lambda h, x: (h + x).sin()), random(STEPS, WIDTH), only=["pullback"])
    assert with_checkpoints(op) == (False, False)
    text = str(adbridge.explain(op, random(STEPS, WIDTH)))
    assert "cannot take checkpoints, as it reads an array that it writes" in text


@pytest.mark.not_mirrored("too long for the interpreter")
@pytest.mark.parametrize("outer", ["", "for (int again = 0; again < B / 32; again++)"])
def test_storage_grows_as_the_root_of_the_steps(outer):
    body = f"double h = 0.5; {outer} {LOOP} h = h * cos(h) / 4 + x[s]; y[t] = h;"
    op = scan_kernel(body, out=lambda x: Spec(WIDTH, x.dtype))

    def stored(steps):
        text = str(adbridge.explain(op, np.zeros(steps)))
        assert "with a checkpoint every" in text
        return int(re.search(r"at most ([\d,]+) bytes", text)[1].replace(",", ""))

    assert stored(1 << 22) <= 4.1 * stored(1 << 18) < 1 << 19
    fixed = 0.9  # with this x, h settles there, and each step shrinks a change by `slope`
    slope = (np.cos(fixed) - fixed * np.sin(fixed)) / 4
    x = np.full(250_001, fixed - fixed * np.cos(fixed) / 4)
    assert_close(op.vjp_op(x, np.ones(WIDTH)), WIDTH * slope ** np.arange(x.size)[::-1])


@pytest.mark.parametrize(
    ("loop", "is_bounded"),
    [
        ("for (int i = ends[0]; i < ends[1]; i += 256)", False),
        ("for (int i = 0; i < (ends[1] + 127) / 128; i++)", False),
        ("for (unsigned i = 0; i < unsigned(ends[1]); i += 1024)", False),
        ("for (int i = 0; i < min(ends[1], n); i++)", True),
    ],
)
def test_the_width_of_an_integer_from_an_array_is_no_limit_for_a_loop(loop, is_bounded):
    source = f"""__global__ void k(const double* x, const int* ends, double* y, int n) {{
      double a = x[threadIdx.x];
      {loop} a = sin(a);
      y[threadIdx.x] = a;
    }}"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x, _: x, grid=1, block=32)
    x, ends = random(32), torch.tensor([0, 1], dtype=torch.int32)
    assert_close(op.vjp_op(x, ends, x, n=1 << 18), x * x.cos())
    assert ("with a checkpoint" in adbridge.explain(op, x, ends, n=1 << 18)) == is_bounded
