import collections
import gc
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from adbridge import ArgumentError, ConversionError, convert, tape
from frameworks import Jax, Tape, Torch, address, assert_close, host, needs_gpu
from styles import square

MAKERS = {"numpy": Tape("cpu"), "torch": Torch("cpu"), "jax": Jax("cpu"), "cupy": Tape("cuda")}
TARGETS = ["numpy", "torch", "jax", pytest.param("cupy", marks=needs_gpu)]
DTYPES = [*"?bBhiqefdFD", ml_dtypes.bfloat16]


def aligned(shape=(2, 3, 4), dtype=np.float32):
    return convert(np.arange(np.prod(shape)).astype(dtype).reshape(shape), "numpy", copy=True)


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned():
    x = np.zeros(25, np.uint8)[1:].view(np.float32)
    x[...] = np.arange(6)
    return x


LAYOUTS = {
    "transposed": lambda: aligned().transpose(2, 0, 1),
    "sliced": lambda: aligned()[:, ::2],
    "rows of column-major": lambda: np.asfortranarray(aligned((4, 5)))[1:3, :],
    "negative stride": lambda: aligned()[::-1],
    "negative stride on one element": lambda: aligned((1, 3))[::-1],
    "broadcast": lambda: np.broadcast_to(aligned((3,)), (2, 3)),
    "0-d": lambda: np.array(2.5, np.float32),
    "empty": lambda: aligned()[:, :0],
    "read-only": lambda: read_only(aligned()),
    "read-only transposed": lambda: read_only(aligned().T),
    "bfloat16 transposed": lambda: aligned(dtype=ml_dtypes.bfloat16).T,
    "misaligned": misaligned,
    "field of a record": lambda: np.array([(1, 2.0), (3, 4.0)], "i1, f4")["f1"],
    "byte-swapped": lambda: aligned().astype(">f4"),
    "scalar": lambda: np.float32(2.5),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda d: np.dtype(d).name)
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("source", TARGETS)
def test_every_pair_and_dtype(source, to, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    x = MAKERS[source].array(values)
    for copy in None, True:
        y = convert(x, to, copy=copy)
        assert type(y) is type(MAKERS[to].array(values))
        assert y.dtype == MAKERS[to].array(values).dtype
        assert_close(y, values)
    assert address(y) != address(x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("to", TARGETS)
def test_layouts(layout, to):
    x = LAYOUTS[layout]()
    y = convert(x, to)
    assert_close(y, x)
    for onward in "numpy", "torch", "jax":
        assert_close(convert(y, onward), x)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("empty", "scalar")])
@pytest.mark.parametrize("to", ["numpy", "torch", "jax"])
def test_copy_false_shares_or_gives_the_reason(layout, to):
    x = LAYOUTS[layout]()
    shared = address(convert(x, to)) == address(x)
    if shared:
        assert address(convert(x, to, copy=False)) == address(x)
    else:
        with pytest.raises(ConversionError, match=r"cannot share memory: \w+"):
            convert(x, to, copy=False)


@given(index=basic_indices((3, 4, 5)), to=st.sampled_from(["torch", "jax"]), swap=st.booleans())
def test_any_view(index, to, swap):
    x = aligned((3, 4, 5))[index]
    x = x.T if swap else x
    assert_close(convert(x, to), x)


@pytest.mark.parametrize("order", itertools.permutations(range(3)), ids=str)
def test_permuted_tensors_are_shared_with_jax(order):
    x = torch.arange(24.0).reshape(2, 3, 4).permute(order)
    y = convert(x, "jax", copy=False)
    assert address(y) == address(x)
    assert_close((y, jax.jit(lambda a: a + 1)(y)), (x, x + 1))
    assert_close((square(y), jax.jit(square)(y)), (x * x, x * x))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, bool])
@pytest.mark.parametrize(
    ("source", "to"),
    [("numpy", "torch"), ("numpy", "jax"), ("torch", "numpy"), ("torch", "jax"), ("jax", "numpy")],
)
@pytest.mark.slow
def test_shared_result_outlives_its_source(source, to, dtype):
    values = np.ones(1 << 18, dtype)
    x = convert(values, "numpy", copy=True) if source == "numpy" else MAKERS[source].array(values)
    y = convert(x, to, copy=False)
    assert address(y) == address(x)
    del x
    gc.collect()
    litter = [np.zeros_like(values) + values * 0 for _ in range(8)]
    assert host(y).all()
    assert not litter[0].any()


def test_lazy_tensor_states():
    z = torch.tensor([1 + 2j])
    for to in "numpy", "jax":
        assert_close(convert(z.conj(), to), [1 - 2j])
        assert_close(convert(z.conj().imag, to), [-2])
        assert_close(convert(torch._efficientzerotensor(1000), to), np.zeros(1000))
        with pytest.raises(ConversionError, match="negated it lazily"):
            convert(z.conj().imag, to, copy=False)


def test_immutable_sources_cannot_be_written_through():
    for source in jnp.ones(16), read_only(np.ones(16)):
        convert(source, "torch").zero_()
        assert source.all()
    assert not convert(jnp.ones(16, device=jax.devices("cpu")[0]), "numpy").flags.writeable


def test_writes_that_pytorch_would_miss_are_refused():
    leaf = torch.ones(3, requires_grad=True)
    for x in leaf, leaf * 2, torch.ones(1).expand(3):
        y = convert(x, "numpy", copy=False)
        with pytest.raises(ValueError, match="read-only"):
            y[0] = 5
        assert convert(x, "numpy", copy=True).flags.writeable
    assert not convert(leaf, "torch").requires_grad


@pytest.mark.parametrize("x", [np.array([2**40 + 1]), torch.ones(2, dtype=torch.float64)])
def test_x64_off_never_narrows(x):
    with jax.enable_x64(False), pytest.raises(ConversionError, match="jax_enable_x64"):
        convert(x, "jax")


def test_containers():
    point = collections.namedtuple("point", "x y")
    on_host = jnp.ones(1, device=jax.devices("cpu")[0])
    found = convert({"a": [np.ones(1), None], "b": point(on_host, (torch.ones(1),))}, "torch")
    assert found == {"a": [torch.ones(1), None], "b": point(torch.ones(1), (torch.ones(1),))}
    assert isinstance(found["b"].x, torch.Tensor)


def test_sharded_array_is_gathered():
    mesh = jax.make_mesh((4,), ("i",), devices=jax.devices("cpu"))
    x = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, jax.P("i")))
    assert_close(convert(x, "torch"), np.arange(8.0))
    with pytest.raises(ConversionError, match="several devices"):
        convert(x, "numpy", copy=False)


def test_bad_input():
    for x, message in [
        ({"a": ["text"]}, r"x\['a'\]\[0\], 'torch'\): a str is not an array"),
        (np.array(["text"]), "dtype <U4"),
        (np.ma.array([1.0], mask=[True]), "mask would be ignored"),
        (torch.ones(1, device="meta").numel, "not an array"),
    ]:
        with pytest.raises(ConversionError, match=message):
            convert(x, "torch")
    with pytest.raises(ConversionError, match="on meta"):
        convert(torch.ones(1, device="meta"), "numpy")
    with pytest.raises(ArgumentError, match="`to` is one of"):
        convert(np.ones(1), "pytorch")


@pytest.mark.parametrize("grad", [jax.grad, tape.grad, torch.func.grad])
def test_traced_arrays_are_refused(grad):
    x = torch.ones(()) if grad is torch.func.grad else 1.0
    with pytest.raises(ConversionError, match=r"tracing|on the tape"):
        grad(lambda x: convert(x, "numpy"))(x)
