"""The interpreter computes what the ISA says, and refuses what that leaves undefined."""

import math
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import adbridge
import ptx
from frameworks import assert_close

FAULTY = Path(__file__).with_name("faulty")


def run(body, *words, threads=1, seed=0):
    """In `body`, %a is the address of the 32-bit `words`, and %own that of this thread's."""
    text = f""".version 7.8
    .visible .entry k(.param .b64 given) {{
      .reg .b64 %a, %own, %d; .reg .b32 %t, %x, %y, %z; .reg .pred %p;
      .shared .align 4 .b8 tile[256]; .local .align 4 .b8 mine[8];
      ld.param.b64 %a, [given]; mov.u32 %t, %tid.x; mad.wide.u32 %own, %t, 4, %a;
      {body}
      ret;
    }}"""
    memory = np.array(words or [0] * threads, np.uint32)
    arrays = {4096: memoryview(memory.view(np.uint8))}
    ptx.Kernel(text, "k", seed).launch(
        (1, 1, 1), (threads, 1, 1), [struct.pack("Q", 4096)], 0, arrays
    )
    return memory


def computed(instruction, a, b, dtype):
    loads = "ld.global.b32 %x, [%a]; ld.global.b32 %y, [%a+4];"
    words = np.array([a, b], dtype).view(np.uint32)
    return run(f"{loads} {instruction}; st.global.b32 [%a], %z;", *words)[:1]


@given(*[st.floats(width=32)] * 2)
def test_float_arithmetic_is_numpys(a, b):
    a, b = np.float32([a, b])
    with np.errstate(all="ignore"):
        expected = {"add.rn": a + b, "mul.rn": a * b, "div.rn": a / b, "max": np.fmax(a, b)}
    for name, value in expected.items():
        np.testing.assert_equal(
            computed(f"{name}.f32 %z, %x, %y", a, b, "f").view("f") + 0, value + 0
        )
    whole = 0 if math.isnan(a) else int(np.clip(float(a), -(2**31), 2**31 - 1))
    assert computed("cvt.rzi.s32.f32 %z, %x", a, b, "f").view("i") == whole


@given(*[st.integers(-(2**31), 2**31 - 1)] * 2)
def test_integer_arithmetic_wraps(a, b):
    expected = {"sub": a - b, "mul.lo": a * b, "mul.hi": a * b >> 32, "min": min(a, b)}
    for name, value in (expected | ({"rem": int(math.fmod(a, b))} if b else {})).items():
        assert computed(f"{name}.s32 %z, %x, %y", a, b, "i") == value % 2**32


NEIGHBOUR = """mov.b64 %d, tile; mad.wide.u32 %d, %t, 4, %d; st.shared.b32 [%d], %t; {}
xor.b64 %d, %d, 128; ld.shared.b32 %x, [%d]; st.global.b32 [%own], %x;"""


def test_barriers_shuffles_and_atomics():
    lanes = np.arange(64)
    assert_close(run(NEIGHBOUR.format("barrier.sync 0;"), threads=64), lanes ^ 32)
    shuffle = "shfl.sync.down.b32 %x, %t, 3, 31, -1; st.global.b32 [%own], %x;"
    assert_close(run(shuffle, threads=64), np.where(lanes % 32 < 29, lanes + 3, lanes))
    ticket = "atom.global.add.u32 %x, [%a+256], 1; st.global.b32 [%own], %x;"
    orders = [run(ticket, *[0] * 65, threads=64, seed=seed)[:64] for seed in range(8)]
    assert all(sorted(order) == [*lanes] for order in orders)
    assert len({order[0] < order[32] for order in orders}) == 2  # either warp may go first


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %x, [%own+4];", "outside every allocation"),
        ("ld.global.b64 %d, [%a+4];", "not aligned to 8"),
        ("ld.shared.b32 %x, [tile+256];", "outside shared memory"),
        ("ld.shared.b32 %x, [%a+4096];", "outside shared memory"),
        ("mov.b64 %d, tile; ld.b32 %x, [%d];", "outside every allocation"),
        ("mov.b64 %d, mine; cvta.local.u64 %d, %d; red.add.u32 [%d], 1;", "atomic .* on local"),
        (NEIGHBOUR.format(""), "a race"),
        (NEIGHBOUR.format("bar.warp.sync -1;"), "a race"),
        ("ld.global.b32 %x, [%a]; add.s32 %x, %x, 1; st.global.b32 [%a], %x;", "a race"),
        ("shfl.sync.idx.b32 %x, %t, 0, 31, 1;", "not in its mask"),
        ("setp.eq.u32 %p, %t, 3; @%p bar.warp.sync -1; barrier.sync 0;", "waits for ever"),
    ],
    ids=lambda text: text[-30:],
)
def test_what_is_undefined_is_a_fault(body, message):
    with pytest.raises(ptx.Fault, match=message):
        run(body, threads=64)


@pytest.mark.parametrize(
    ("name", "message", "gradient"),
    [
        ("leak", "leaks 16 bytes of the device's heap", [2 * 4 * 10 * 52, 4 * 10 * 52]),
        ("local_atomics", "an atomic operation on local memory", [3, 1]),
    ],
)
class TestFaultsOfTheFirstRelease:
    """faulty/ has the pullback that commit f5b19fb made of each source there."""

    def test_the_interpreter_catches_it(self, name, message, gradient):
        memory = np.float32([1, 2, 0, 0, 0, 0, 1, 1])  # x, y, and their adjoints
        slots = struct.pack("6Q", 4096, 4104, 4112, 4120, 0, 0)
        kernel = ptx.Kernel((FAULTY / f"{name}.ptx").read_text(), "adbridge_kernel")
        with pytest.raises(ptx.Fault, match=message):
            kernel.launch((1, 1, 1), (2, 1, 1), [slots], 0, {4096: memoryview(memory.view("u1"))})

    def test_it_is_gone(self, name, message, gradient, cupy):
        op = adbridge.cuda_kernel(FAULTY / f"{name}.cu", "k", out=lambda x: x, grid=1, block=2)
        assert op.vjp_op(cupy.arange(1, 3, dtype="f"), cupy.ones(2, "f")).tolist() == gradient
