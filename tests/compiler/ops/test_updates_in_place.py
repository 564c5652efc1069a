"""`inout=` where the framework can give the array away."""

import ast
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code

import adbridge
import strict_cupy
from adbridge import RuleError
from adbridge._calls.results import Buffers
from adbridge._ops.op import bind
from frameworks import assert_close

pytestmark = pytest.mark.slow
SOURCE = """
__global__ void poke(float* u, const int* at, const float* v, float* old) {
  const int t = threadIdx.x;
  old[t] += u[at[t]];
  u[at[t]] = 2 * old[t] + v[t];
}
__global__ void follow(int* next, const int* at) { next[next[at[threadIdx.x]]] = 0; }
__global__ void shift(float* u, const float* v, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  u[i] = sinf(u[i]) + v[(i + 1) % n];
}"""
N = 1 << 19
AT, V = np.arange(10, dtype="i") * 5001, np.arange(10, dtype="f") / 4


@cache
def poke():
    return adbridge.cuda_kernel(
        SOURCE, "poke", inout="u", out=lambda u, at, v: (u, v), grid=1, block=10
    )


def poked(u, times=1):
    u = np.asarray(u).astype("f")
    for _ in range(times):
        u[..., AT] = 2 * u[..., AT] + V
    return u


def tensors():
    return torch.arange(N, dtype=torch.float32), torch.from_numpy(AT), torch.from_numpy(V)


def test_jit_updates_a_donated_array_where_it_lies():
    f, u = jax.jit(lambda u: poke()(u, AT, V), donate_argnums=0), jnp.ones(N, "f")
    address, (found, old) = u.unsafe_buffer_pointer(), f(u)
    assert found.unsafe_buffer_pointer() == address
    assert f.lower(found).compile().memory_analysis().temp_size_in_bytes < N
    assert_close(found, poked(np.ones(N)))
    assert_close(old, np.ones(10))


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_compiled_loop_copies_nothing_in_its_steps(batch):
    def loop(u):
        return adbridge.scan(lambda u, _: (poke()(u, AT, V)[0], None), u, length=5)[0]

    f = jax.jit(jax.vmap(loop) if batch else loop, donate_argnums=0)
    u = jnp.ones((*batch, N), "f")
    assert f.lower(u).compile().memory_analysis().temp_size_in_bytes < N
    assert_close(f(u), poked(np.ones((*batch, N)), 5))


def test_an_array_that_is_still_needed_keeps_its_values():
    options = {"out": lambda u, v: u, "grid": 8, "block": 32, "values": {"n": 256}}
    shift, u = (
        adbridge.cuda_kernel(SOURCE, "shift", inout="u", **options),
        jnp.arange(256, dtype="f"),
    )

    def f(shift, u):
        w = u + 1
        return jax.vmap(lambda v: shift(w, v))(jnp.stack([u, -u])) * shift(w, w) * w

    own, theirs = partial(f, shift), partial(f, lambda u, v: jnp.sin(u) + jnp.roll(v, -1))
    assert_close(jax.jit(own)(u), theirs(u), 1e-3)
    assert_close(*(jax.jit(jax.grad(lambda u, g=g: g(u).sum()))(u) for g in (own, theirs)), 1e-3)
    assert_close(u, np.arange(256))


@pytest.mark.parametrize(
    ("last", "message"), [(N, f"index {N} of 'u'"), (0, "a race at index 0 of 'u'")]
)
def test_the_checks_hold_in_place(last, message):
    f, u = jax.jit(lambda u, at: poke()(u + 0, at, V)[0]), jnp.ones(N, "f")
    f(u, AT).block_until_ready()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        f(u, np.r_[AT[:-1], last].astype("i")).block_until_ready()


def test_a_kernel_that_follows_its_own_array_gets_a_copy():
    """In place, the second run that names the fault would find the index overwritten."""
    follow = adbridge.cuda_kernel(
        SOURCE, "follow", inout="next", out=lambda x, _: x, grid=1, block=2
    )
    start = jnp.zeros(N, "i").at[0].set(N).at[1].set(0)
    with pytest.raises(
        (ValueError, jax.errors.JaxRuntimeError), match=f"stores to index {N} of 'next'"
    ):
        jax.jit(lambda x: follow(x + 0, np.arange(2, dtype="i")))(start).block_until_ready()


def test_a_gpu_launches_on_the_array_itself(monkeypatch):
    cupy = strict_cupy.install(monkeypatch)
    args = [cupy.array(x) for x in (np.ones(N, "f"), AT, V)]
    call = bind(poke(), args, {})[1].in_place(
        [adbridge.Spec(x.shape, x.dtype) for x in args], "cuda"
    )
    assert call.updates == ((0, 0),)
    _, old = call.run(args, Buffers(lambda i, y: cupy.ones(y.shape, y.dtype) if i else args[0]))
    assert_close(args[0].get(), poked(np.ones(N)))
    assert_close(old.get(), np.ones(10))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_pytorchs_scan_gives_its_carry_away_after_two_steps(mode):
    (u, at, v), addresses = tensors(), []

    def step(u, _):
        new, old = poke()(u, at, v)
        addresses.append(new.data_ptr())
        return new, old[u.ndim]

    with mode():
        final, ys = adbridge.scan(step, u, length=6)
    assert len({*addresses[1:]}) == 1
    assert type(final) is torch.Tensor
    assert_close(final, poked(np.arange(N), 6), 1e-6)
    assert_close(ys, [poked(np.arange(N), n)[AT[1]] for n in range(6)], 1e-6)
    assert_close(u, np.arange(N))


USES = {
    "nothing": lambda u, op: (op(u), 0),
    "twice": lambda u, op: (op(op(u)), 0),
    "read before": lambda u, op: (lambda y: (op(u), y))(u[AT[1]].item()),
    "read after": lambda u, op: (op(u), u[AT[1]].item()),
    "a view": lambda u, op: (lambda view: (op(u), view[0].item()))(u[AT[1] :]),
    "NumPy's view": lambda u, op: (lambda view: (op(u), float(view[AT[1]])))(u.numpy()),
    "given twice": lambda u, op: (op(u).add_(op(u)), 0),
    "the result changed": lambda u, op: (op(u).mul_(0.5), u[AT[1]].item()),
    "kept as it was": lambda u, op: (u, op(u)[AT[1]].item()),
}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*USES]), min_size=1, max_size=3))
def test_any_use_of_the_carry_sees_what_it_would_with_copies(names):
    start, at, v = tensors()

    def step(op, u, _):
        seen = []
        for name in names:
            u, y = USES[name](u, op)
            seen.append(float(y))
        return u, seen

    own = partial(step, lambda u: poke()(u, at, v)[0])
    theirs = partial(step, lambda u: u.index_put((at,), 2 * u[at] + v))
    (a, ys), (b, expected) = (adbridge.scan(f, start, length=5) for f in (own, theirs))
    assert_close(a, b, 1e-5)
    assert_close(torch.stack(ys), torch.stack(expected), 1e-5)


def test_a_field_that_becomes_the_other_carry_is_not_given_away():
    u, at, v = tensors()
    step = lambda c, _: ((poke()(c[0], at, v)[0], c[0]), None)  # noqa: E731
    (now, before), _ = adbridge.scan(step, (u, u), length=5)
    assert type(before) is torch.Tensor
    assert_close(now, poked(u, 5), 1e-6)
    assert_close(before, poked(u, 4), 1e-6)


def test_a_late_use_of_a_tensor_that_was_given_away_raises():
    u, at, v = tensors()

    def step(u, n):
        return poke()(u, at, v)[0], u.sum() if n == 4 else n * 1.0

    with pytest.raises(RuleError, match=r"poke has updated this tensor in place.*clone"):
        adbridge.scan(step, u, torch.arange(5))


def test_pytorchs_scan_keeps_its_gradient():
    u, at, v = tensors()
    final, _ = adbridge.scan(
        lambda u, v: (poke()(u, at, v)[0], None), u, vs := v.repeat(4, 1).requires_grad_()
    )
    final.sum().backward()
    assert_close(vs.grad, np.outer([8, 4, 2, 1], np.ones(10)))


def test_torch_compile_copies_only_its_argument():
    def chain(u, v):
        for _ in range(4):
            u = op(u, at, v)[0]
        return u

    op, (u, at, v), compiled = poke(), tensors(), torch.compile(chain, fullgraph=True)
    found, (code,) = run_and_get_code(compiled, u, v)
    assert code.count(f"empty_strided_cpu(({N}, )") == 1
    assert_close(found, poked(np.arange(N), 4), 1e-6)
    assert_close(u, np.arange(N))
    compiled(u, v.requires_grad_()).sum().backward()
    assert_close(v.grad, np.full(10, 15))


def test_the_mutating_operator_keeps_pytorchs_contract():
    op, (u, at, v) = poke(), tensors()
    compiled = torch.compile(lambda u: op(u + 1, at, v)[0], fullgraph=True)
    (key,) = re.findall(
        r"adbridge\.update\.default\(.*\], ('.*')\)", run_and_get_code(compiled, u)[1][0]
    )
    given = [u, torch.zeros(10)], [at, v], ast.literal_eval(key)
    assert set(torch.library.opcheck(torch.ops.adbridge.update.default, given).values()) == {
        "SUCCESS"
    }
