"""Makes small launches take the paths that are meant for large ones."""

from contextlib import contextmanager
from unittest import mock

from adbridge.compiler._abi.jobs import Variant
from adbridge.compiler._ops import invocation
from adbridge.compiler._runtime import (
    checkpoints,
    cpu,
    cpu_plan,
    gathers,
    lanes,
    program,
    saving,
    windows,
)


@contextmanager
def as_if_large():
    """Code for coherent vectors; one gradient for all cores; cotangents only read; windows;
    gathers on a GPU."""
    with (
        mock.patch.object(lanes, "_LEAST_WORK", 0),
        mock.patch.object(cpu_plan, "_LEAST_STREAMED", 0),
        mock.patch.multiple(windows, _FEWEST_SLABS=1, _LEAST_PLANE=0),
        mock.patch.multiple(cpu, _PIECE_BYTES=0, _LEAST_RUN=0),
        mock.patch.multiple(gathers, _LEAST_TERMS=0, _ENOUGH_THREADS=0, _MOST_TRIES=30),
        mock.patch.multiple(
            gathers, _MOST_HEAVY_TRIES=30, _LARGEST_TABLE=1000, _FEWEST_FOR_A_TABLE=0
        ),
    ):
        yield


@contextmanager
def saving_all(runs=None):
    """The kernel saves what each search or sum finds. With `runs`, it has room for only so many."""
    counts = (lambda *_: (runs, 1)) if runs else saving._counts
    with mock.patch.multiple(
        saving,
        _LEAST_SKIPPED=0,
        _LEAST_IN_ALL=0,
        _MANY_SKIPPED=0,
        _counts=counts,
        is_large=lambda *_: True,
    ):
        yield


def dropping_small_inputs():
    """An op saves no input that its derivatives ignore, however small."""
    return mock.patch.object(invocation, "_LEAST_DROPPED", 0)


def lanes_at_any_cost():
    original = program.Program.cpu_code

    def cpu_code(self, types, steps, form):
        variant = form.variant if form.variant is Variant.CHECKED else Variant.LANES
        return original(self, types, steps, form._replace(variant=variant))

    return mock.patch.object(program.Program, "cpu_code", cpu_code)


@contextmanager
def in_segments(passes):
    """A pullback takes a checkpoint after so many passes of any loop that allows it."""
    with (
        mock.patch.multiple(
            checkpoints, _FEWEST_ITERATIONS=2, _split=lambda count, _: (passes, -(-count // passes))
        ),
        mock.patch.object(cpu_plan, "_MOST_TAPED", -1),
        mock.patch.object(program, "budget", return_value=-1),
    ):
        yield


def in_order():
    """Each pullback is a reverse step of its own."""
    return mock.patch.object(invocation, "mode_of", invocation.mode_in_order)
