"""A launch beside OpenMP's threads, forks and signal handlers."""

import os
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import adbridge
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.modes import FORWARD
from frameworks import assert_close, python

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("only the CPU's launcher is tested")]
SOURCE = """__global__ void k(const double* x, double* y, int rounds) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  double v = x[i];
  for (int r = 0; r < rounds; r++) v = cos(v);
  y[i] = v;
}"""
BLOCKS = 4096
X, FIXED_POINT = np.ones(32 * BLOCKS), 0.7390851332151607


@pytest.fixture(scope="module")
def op():
    made = adbridge.cuda_kernel(SOURCE, "k", out=lambda x: x, grid=BLOCKS, block=32)
    assert_close(made(X, rounds=100), FIXED_POINT * X)
    return made


@pytest.fixture
def on_signal():
    """The signal comes from another thread, while the launch runs."""

    def arrange(handler):
        signal.signal(signal.SIGINT, handler)
        threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()

    before = signal.getsignal(signal.SIGINT)
    yield arrange
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_a_time_loop_at_a_grids_barrier(on_signal):
    source = SOURCE.replace("v = cos(v);", "v = cos(v), cooperative_groups::this_grid().sync();")
    kernel, y = adbridge.kernel(source, "k"), np.zeros_like(X)
    kernel(X, y, 0, grid=BLOCKS, block=32)
    y[:] = 0
    on_signal(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        kernel(X, y, 10**9, grid=BLOCKS, block=32)
    assert not y.any()


@pytest.mark.parametrize("is_bare", [False, True])
def test_ctrl_c_stops_a_launch_part_way(is_bare, op, on_signal):
    """An op's launch also zeroes its result, a window at a time."""
    kernel, y = adbridge.kernel(SOURCE, "k"), np.zeros_like(X)
    kernel(X, y, 0, grid=BLOCKS, block=32)
    y[:], rounds = -1, 10**6
    own = definition_of(op).implementation.invocation([X], {"rounds": rounds})
    launch = own.descriptor(FORWARD, own.all_positions(FORWARD), True)
    on_signal(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        kernel(X, y, rounds, grid=BLOCKS, block=32) if is_bare else launch.run([X, y])
    assert (y > 0).mean() < 0.1
    assert_close(op(X, rounds=100), FIXED_POINT * X)


def test_a_handler_may_launch_and_let_the_launch_go_on(op, on_signal):
    found = []
    on_signal(lambda *_: found.append(op(X, rounds=100)))
    while not found:
        assert_close(op(X, rounds=3000), FIXED_POINT * X)
    assert_close(found[0], FIXED_POINT * X)


def test_a_first_launch_in_pieces_rounds_as_later_ones_do():
    source = """__global__ void k(const float* x, const float* w, float* y) {
      const int i = (blockIdx.y * 4 + threadIdx.y) * 4800 + blockIdx.x * 32 + threadIdx.x;
      y[i] = x[i] * w[i * 7 % 6007];
    }"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x, _: x, grid=(150, 8), block=(32, 4))
    x, w = torch.randn(32 * 4800), torch.ones(6007, requires_grad=True)
    first, *others = (torch.autograd.grad(op(x, w).sum(), w)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
    assert_close(first, torch.zeros(6007).index_add(0, torch.arange(len(x)) * 7 % 6007, x), 1e-4)


TWO_THREADS = {"OMP_NUM_THREADS": "2"}
FORKING = f"""
import os, sys, numpy as np, torch, adbridge
op = adbridge.cuda_kernel('''{SOURCE}''', "k", out=lambda x: x, grid={BLOCKS}, block=32)
run = lambda: print(op(np.ones({X.size}), rounds=100)[-1].round(4), flush=True)
torch.ones(10**6).sin()
if sys.argv[1] == "after":
    run()
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
import signal; signal.alarm(120)
run()
os._exit(0)
"""


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_fork_does_not_wait_for_its_parents_openmp_threads(when, op):
    assert set(python("-c", FORKING, when, env=TWO_THREADS).stdout.split()) == {"0.7391"}


IN_THE_TEAM = f"""
import os, pathlib, torch, adbridge
op = adbridge.cuda_kernel('''{SOURCE}''', "k", out=lambda x: x, grid={BLOCKS}, block=32)
before = set(os.listdir("/proc/self/task"))
x = torch.ones({X.size}, dtype=torch.float64).sqrt()
team = set(os.listdir("/proc/self/task")) - before
print(*op(x, rounds=2000).unique().numpy().round(4), len(team))
print(sum(int(pathlib.Path(f"/proc/self/task/{{t}}/stat").read_text().split()[13]) for t in team))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.skipif(os.cpu_count() == 1, reason="it needs a second core")
def test_pytorchs_own_threads_do_the_work(op):
    """They are told not to spin, so any time that they use is for the launch."""
    env = {"OMP_NUM_THREADS": str(os.cpu_count()), "OMP_WAIT_POLICY": "passive"}
    value, threads, ticks = python("-c", IN_THE_TEAM, env=env).stdout.split()
    assert value == "0.7391"
    assert int(threads) > 0
    assert int(ticks) > 0
