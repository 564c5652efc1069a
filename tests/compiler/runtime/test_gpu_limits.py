"""What runs on the CPU also compiles for a GPU, and fits its registers and shared memory."""

import io
import struct

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import adbridge
from cuda_ops import cubins, op_from
from frameworks import assert_close
from small_kernels import kernel

REGISTER_COUNT, MAX_THREADS = 0x2F, 0x05
"""Attributes in a cubin's `.nv.info` sections."""
EACH = range(40)
CROWDED = f"""T {", ".join(f"a{j} = x[(threadIdx.x + {j}) % n]" for j in EACH)};
for (int t = 0; t < n % 3; t++) {", ".join(f"a{j} += a{(j + 7) % 40}" for j in EACH)};
y[threadIdx.x] = {" + ".join(f"a{j} * a{(j + 13) % 40}" for j in EACH)};"""


def attribute(cubin, wanted):
    """Its words. A record has a format, an attribute and a size; format 4 has words after it."""
    elf = ELFFile(io.BytesIO(cubin))
    for data in (x.data() for x in elf.iter_sections() if x.name.startswith(".nv.info")):
        while data:
            form, name, size = struct.unpack_from("BBH", data)
            if name == wanted:
                return struct.unpack_from(f"{size // 4}I", data, 4)
            data = data[4 + size * (form == 4) :]
    return None


def crowded(block, bounds=""):
    source = f"""constexpr int WARP = 32;
    template <class T> __global__ void {bounds} k(const T* x, T* y, int n) {{ {CROWDED} }}"""
    return op_from(source, block=block, values=lambda x: {"n": x.size})


@pytest.mark.slow
def test_registers_are_limited_for_the_block():
    for block, is_limited in (1024, True), (128, False):
        for code in cubins(crowded(block), np.ones(block)):
            assert (attribute(code, REGISTER_COUNT)[1] <= 64) == is_limited


@pytest.mark.parametrize(
    ("bounds", "block", "threads", "registers"),
    [
        ("__launch_bounds__(16 * WARP, sizeof(T) / 2)", 128, 512, 32),
        ("__launch_bounds__(100)", 100, 128, 255),
        ("__launch_bounds__(64, 32)", 256, None, 255),
        ("__launch_bounds__(FROM_ELSEWHERE)", 512, 512, 128),
        ("__maxnreg__(40)", 256, None, 40),
        ("__maxnreg__(200)", 1024, 1024, 64),
    ],
)
def test_a_kernels_own_bounds_are_kept_unless_the_block_is_larger(
    bounds, block, threads, registers
):
    (cubin,) = adbridge.compiler.warm(crowded(block, bounds), np.ones(block), arch="sm_90", order=0)
    assert attribute(cubin, MAX_THREADS) == (threads and (threads, 1, 1))
    assert attribute(cubin, REGISTER_COUNT)[1] <= registers


@pytest.mark.slow
def test_a_crowded_block_launches(cupy):
    ones = cupy.ones(1024)
    op = kernel("y[i] = pow(x[i], x[i]) * erf(x[i]) / lgamma(x[i] + 2);", block=1024)
    slope = 0.8427007929497149 / np.log(2) * (1 - 0.9227843350984671 / np.log(2))
    slope += 2 / np.sqrt(np.pi) / np.e / np.log(2)
    assert_close(op.vjp_op(ones, ones), np.full(1024, slope))


REFUSED_BY_NVRTC = {
    "max(float, int)": ("y[i] = max(x[i], 2);", [2, 2, 3, 4]),
    "half * float": ("y[i] = __half(x[i]) * 0.5f;", [0.5, 1, 1.5, 2]),
    "half > int": ("y[i] = __half(x[i]) > 2;", [0, 0, 1, 1]),
    "atomicMax on float": ("atomicMax(y, x[i]);", [4, 0, 0, 0]),
    "atomicAdd on int64_t": (
        "__shared__ int64_t s; s = 0; __syncthreads(); "
        "atomicAdd(&s, i); __syncthreads(); y[i] = s;",
        [6, 6, 6, 6],
    ),
    "64 KB of static shared memory": (
        "__shared__ T s[16384]; s[i * 5000] = x[i]; __syncthreads(); y[i] = s[(3 - i) * 5000];",
        [4, 3, 2, 1],
    ),
    "an array of variable length": (
        "T own[n]; for (int j = 0; j < n; j++) own[j] = x[j]; y[i] = own[n - 1 - i];",
        [4, 3, 2, 1],
    ),
    "assert": ("assert(x[i] > 0); y[i] = x[i];", [1, 2, 3, 4]),
}


@pytest.mark.parametrize("name", REFUSED_BY_NVRTC)
class TestWhatNvrtcRefuses:
    @pytest.fixture
    def op(self, name):
        return kernel(REFUSED_BY_NVRTC[name][0], dtype="float32", block=4)

    def test_runs_on_the_cpu_and_compiles_for_a_gpu(self, name, op):
        x = np.float32([1, 2, 3, 4])
        assert op(x).tolist() == REFUSED_BY_NVRTC[name][1]
        (cubin,) = cubins(op, x, order=0)
        assert (b"__assertfail" in cubin) == (name == "assert")

    def test_runs_on_a_gpu(self, name, op, cupy):
        assert op(cupy.arange(1, 5, dtype="f")).tolist() == REFUSED_BY_NVRTC[name][1]


def test_static_and_dynamic_shared_memory_together_pass_the_default_limit(cupy):
    body = """__shared__ T a[10240]; extern __shared__ T b[];
    a[i * 2000] = x[i]; b[i * 1000] = x[i]; __syncwarp(15);
    y[i] = a[(3 - i) * 2000] * b[i * 1000];"""
    op, x = kernel(body, dtype="float32", block=4, shared=16384), cupy.arange(1, 5, dtype="f")
    assert op(x).tolist() == [4, 6, 6, 4]
    assert op.vjp_op(x, cupy.ones(4, "f")).tolist() == [8, 6, 4, 2]


def test_shared_memory_is_counted_whole(stand_in):
    """The arrays and their shadows would just fit, but for the table of the warp operations."""
    body = "extern __shared__ T s[]; s[i] = x[i]; y[i] = __shfl_xor_sync(15, s[i], 1);"
    op, x = kernel(body, block=4, shared=113 * 1024), stand_in.ones(4)
    with pytest.raises(
        adbridge.ArgumentError, match=r"231424 bytes .* shadows, .* has 228208 left"
    ):
        op.vjp_op(x, x)
