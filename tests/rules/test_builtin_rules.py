"""`adbridge.rules`, against the frameworks' own ops."""

import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import sparse

import strict_cupy
from adbridge import ArgumentError, tape
from adbridge.rules import NotPositiveDefiniteError, cholesky, masked_min, sparse_matvec, to_device
from frameworks import Jax, Tape, Torch, assert_close, host, needs_gpu, python
from styles import Style
from transforms import ANY_FRAMEWORK, JAX, TORCH, compare

RNG = np.random.default_rng(0)
PATTERN = sparse.csr_array(np.array([[1.0, 0, 2], [0, 3, 0], [4, 5, 6]]))


def xp_of(x):
    return torch if isinstance(x, torch.Tensor) else x.__array_namespace__()


def gram(x, y):
    place = {"device": x.device} if isinstance(x, torch.Tensor) else {}
    return x @ x.conj().T + y @ y.conj().T + xp_of(x).eye(3, dtype=x.dtype, **place)


def dense(values, index):
    """PATTERN with these values."""
    v = values.reshape(-1)
    rows = [[v[0], 0 * v[0], v[1]], [0 * v[0], v[2], 0 * v[0]], [v[3], v[4], v[5]]]
    return xp_of(v).stack([xp_of(v).stack(row) for row in rows])


def least(x, mask):
    xp = xp_of(x)
    return xp.amin(xp.where(mask, x, xp.inf), 0)


STYLES = [
    Style(
        "cholesky",
        lambda x, y, i: cholesky(gram(x, y))[:, :2],
        lambda x, y, i: xp_of(x).linalg.cholesky(gram(x, y))[:, :2],
    ),
    Style(
        "complex upper cholesky",
        lambda x, y, i: cholesky(gram(x, y), upper=True)[:, 1:],
        lambda x, y, i: xp_of(x).linalg.cholesky(gram(x, y)).conj().T[:, 1:],
        np.complex128,
    ),
    Style(
        "sparse",
        lambda x, y, i: sparse_matvec(PATTERN, x, values=y.reshape(-1)) + sparse_matvec(PATTERN, y),
        lambda x, y, i: dense(y, i) @ x + dense(xp_of(y).cumsum(0 * y.reshape(-1) + 1, 0), i) @ y,
        np.complex128,
    ),
    Style(
        "masked_min",
        lambda x, y, i: x * masked_min(x * y, i[:, None] * (0 * x + 0.5), axis=0),
        lambda x, y, i: x * least(x * y, i[:, None] > 0),
    ),
]
styles = pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
SECOND = "jvp", "vmap of grad", "vmap, nested", "hessian", "jacrev of jacrev", "jacrev of jacfwd"


@styles
@pytest.mark.parametrize("name", [*SECOND, "backward", "is_grads_batched", "compile", "export"])
def test_torch_transforms(name, style, device):
    compare(Torch(device), TORCH[name], style, 1e-10)


@styles
@pytest.mark.parametrize("name", [*SECOND, "grad of jit", "grad of scan"])
@pytest.mark.slow
def test_jax_transforms(name, style, device):
    compare(
        Jax(device), lambda f, x, y: jax.jit(lambda a, b: JAX[name](f, a, b))(x, y), style, 1e-10
    )


@styles
@pytest.mark.parametrize("name", ANY_FRAMEWORK)
def test_tape_transforms(name, style):
    compare(Tape("cpu"), partial(ANY_FRAMEWORK[name], Tape("cpu")), style, 1e-10)


@styles
@pytest.mark.slow
def test_forward_over_forward(fw, style):
    def twice(f, x, y):
        return fw.jvp(lambda a, b: fw.jvp(f, (a, b), (b, a))[1], (x, y), (y, x * x))

    compare(fw, twice, style, 1e-10)


def positive(*batch, n, dtype=float):
    a = RNG.normal(size=(*batch, n, n, 2)) @ [1, 1j if dtype is complex else 0]
    return a @ a.conj().swapaxes(-1, -2) + n * np.eye(n)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(1,), (37,), (2, 3, 5), (0, 4)], ids=str)
def test_cholesky_value_and_hermitian_gradient(fw, shape, dtype):
    a = positive(*shape[:-1], n=shape[-1], dtype=dtype)
    cotangent = positive(*shape[:-1], n=shape[-1], dtype=dtype) / 9 + np.arange(shape[-1])
    value, pull = fw.vjp(cholesky, fw.array(a))
    grad = host(pull(fw.array(cotangent.conj() if fw.conjugates else cotangent))[0])
    expected, back = torch.func.vjp(torch.linalg.cholesky, torch.tensor(a))
    (theirs,) = back(torch.tensor(cotangent))  # not Hermitian, for a general complex cotangent
    assert_close(value, expected)
    assert_close(grad.conj() if fw.conjugates else grad, (theirs + theirs.mH) / 2)
    assert_close(grad, grad.conj().swapaxes(-1, -2), 0)


def test_cholesky_of_a_bad_matrix(fw):
    a = positive(2, 3, n=4)
    a[1, 2] -= 99 * np.eye(4)
    with fw.raises(NotPositiveDefiniteError, r"batch index \(1, 2\) .* not positive definite"):
        jax.block_until_ready(fw.vjp(cholesky, fw.array(a))[0])  # a GPU raises when waited for
    value, pull = fw.vjp(lambda a: cholesky(a, check=False), fw.array(a))
    for result in host((value, *pull(fw.array(a)))):
        assert np.isnan(result[1, 2]).all()
        assert np.isnan(result).sum() == 16
    with pytest.raises(ArgumentError, match="square matrices"):
        cholesky(fw.array(a[..., :3]))


@pytest.mark.parametrize(
    "kind",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
        sparse.lil_matrix,
        sparse.dia_array,
        sparse.bsr_array,
        sparse.dok_array,
    ],
)
@pytest.mark.parametrize("columns", [(), (2,)], ids=["vector", "matrix"])
def test_sparse_formats(fw, kind, columns):
    matrix = RNG.integers(0, 3, (4, 6))
    x, g = RNG.normal(size=(6, *columns)).astype("f"), RNG.normal(size=(4, *columns)).astype("f")
    value, pull = fw.vjp(lambda x: sparse_matvec(kind(matrix), x), fw.array(x))
    assert value.dtype == fw.array(x).dtype
    assert_close((value, *pull(fw.array(g))), (matrix @ x, matrix.T @ g), 1e-5)


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_sparse_values_keep_their_stored_order(fw, form):
    rows, columns = [2, 0, 2, 1, 2], [1, 3, 1, 0, 0]  # unsorted, with a repeat
    a = sparse.coo_array((np.ones(5), (rows, columns))).asformat(form)
    where, x, g = a.tocoo(), np.array([1.0, 2, 3, 4]), np.array([1.0, 10, 100])
    _, pull = fw.vjp(lambda v: sparse_matvec(a, fw.array(x), values=v), fw.array(a.data))
    assert_close(pull(fw.array(g))[0], g[where.row] * x[where.col])


def test_sparse_matrix_may_change_before_the_backward_pass(fw):
    a = PATTERN.copy()
    _, pull = fw.vjp(lambda x: sparse_matvec(a, x), fw.array(np.ones(3)))
    a.data[:], a.indices[:] = 0, 0
    assert_close(pull(fw.array(np.ones(3)))[0], [5, 8, 8])


def test_sparse_never_densifies():
    a = sparse.random_array((11_000, 11_000), density=1e-3, format="csr", rng=0)
    x = np.ones((11_000, 8))
    tracemalloc.start()
    try:
        grads = tape.grad(lambda v, x: sparse_matvec(a, x, values=v).sum(), (0, 1))(a.data, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(grads, (np.full(a.nnz, 8), a.T @ x))
    assert peak < 120 * a.nnz  # a dense copy would take 8,000 bytes for each


def test_sparse_bad_input():
    for args, options, message in [
        ((np.eye(3), np.ones(3)), {}, "'a' is a ndarray"),
        ((PATTERN, np.ones(4)), {}, "with 3 rows"),
        ((PATTERN, np.arange(3)), {}, "Cast both"),
        ((PATTERN, np.ones(3)), {"values": np.ones(5)}, "6 stored values"),
    ]:
        with pytest.raises(ArgumentError, match=f"sparse_matvec.*{message}"):
            sparse_matvec(*args, **options)


@pytest.mark.parametrize("kind", [bool, float])
def test_masked_min_ties_nan_and_empty(fw, kind):
    x = np.array([[1, 1, 0, 2], [3, np.nan, 2, 9], [np.nan, 5, 4, 4], [1, 2, 3, 4], [np.inf] * 4])
    mask = np.array([[1, 1, 0, 1], [1, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]], kind)
    value, pull = fw.vjp(lambda x: masked_min(x, fw.array(mask), axis=-1), fw.array(x))
    np.testing.assert_array_equal(host(value), [1, np.nan, 4, np.inf, np.inf])
    expected = [[0.5, 0.5, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]
    assert_close(pull(fw.array(np.ones(5)))[0], expected)
    assert host(masked_min(*fw.arrays(x[:0], mask[:0]))) == np.inf
    with pytest.raises(ArgumentError, match="must broadcast"):
        masked_min(*fw.arrays(x, mask.T))
    with pytest.raises(ArgumentError, match="axis=2"):
        masked_min(*fw.arrays(x, mask), axis=2)


def test_masked_min_of_a_sparse_product(fw):
    a, x = sparse.random_array((200, 100), density=0.8, rng=0), RNG.normal(size=100)
    mask = (RNG.random(200) < 0.5).astype(float)
    found = fw.grad(lambda x: masked_min(sparse_matvec(a, x), fw.array(mask)))(fw.array(x))
    assert_close(found, jax.grad(lambda x: least(a.toarray() @ x, mask > 0))(x))


def test_rules_never_read_values_on_the_host(monkeypatch):
    a, mask = positive(2, n=3), np.array([True, False, True])

    def loss(a, mask, check=False):
        factor = cholesky(a, check=check)[1]
        return masked_min(sparse_matvec(PATTERN, factor, values=a[:, 0].reshape(-1)) ** 2, mask)

    def second(a, mask):
        return tape.grad(
            lambda a: (
                tape.grad(loss)(a, mask) * tape.jvp(lambda b: loss(b, mask), (a,), (a,))[1]
            ).sum()
        )(a)

    expected = second(a, mask)
    cupy = strict_cupy.install(monkeypatch)
    found = second(cupy.array(a), cupy.array(mask))
    assert strict_cupy.host_reads == []
    loss(cupy.array(a), cupy.array(mask), check=True)
    assert len(strict_cupy.host_reads) == 1
    assert_close(found, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_to_device_across_jax_devices(wrap):
    source, target = jax.devices("cpu")[1:3]
    x = jax.device_put(jnp.ones((2, 3), jnp.float16), source)
    for device in target, "cpu:2":
        value, pull = jax.vjp(wrap(lambda x, device=device: to_device(x, device) ** 2), x)
        (grad,) = pull(value)
        assert (value.devices(), grad.devices(), grad.dtype) == ({target}, {source}, x.dtype)
        assert_close(grad, 2 * x)
    with pytest.raises(ArgumentError, match="no device 'cpu:9'"):
        to_device(x, "cpu:9")


def test_to_device_within_the_host(fw):
    assert_close(
        fw.grad(lambda x: (to_device(x, fw.device) ** 2).sum())(fw.array([1.0, 2])), [2, 4]
    )
    with pytest.raises(ArgumentError, match="not 'gpu0'"):
        to_device(fw.array(1.0), "gpu0")


def test_to_device_on_the_tape(monkeypatch):
    cupy = strict_cupy.install(monkeypatch)
    grad = tape.grad(lambda x: (to_device(x, "cuda") * cupy.array([2.0, 3])).sum())(np.ones(2, "f"))
    assert (type(grad), grad.dtype, list(grad)) == (np.ndarray, np.float32, [2, 3])


@needs_gpu
@pytest.mark.parametrize("kind", [Torch, Jax, Tape])
def test_to_device_host_to_gpu(kind):
    fw, x = kind("cpu"), np.array([1, 2], "f")
    value, pull = fw.vjp(lambda x: to_device(x, "cuda") ** 2, fw.array(x))
    (grad,) = pull(kind("cuda").array(x))
    assert (str(grad.device), grad.dtype) == (str(fw.array(x).device), fw.array(x).dtype)
    assert str(value.device) != str(grad.device)
    assert_close(grad, 2 * x * x)


def install(folder, name, options):
    """A real package, built and installed by pip."""
    (folder / name).mkdir()
    (folder / name / f"{name}.py").write_text(
        f"import adbridge\n\n@adbridge.op(out=lambda a: a, {options})\ndef mine(a): return 2 * a\n"
    )
    (folder / name / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nversion = "1"\n'
        f'[project.entry-points."adbridge.rules"]\nx = "{name}"'
    )
    site = folder / f"site-{name}"
    python("-m", "pip", "install", "--no-build-isolation", "--target", site, folder / name)
    return site


@pytest.mark.slow
def test_packages_add_collide_with_and_override_rules(tmp_path):
    def explained(site, name, first=""):
        script = f"{first}import adbridge, numpy; print(adbridge.explain({name!r}, numpy.eye(2)))"
        done = python("-c", script, cwd=site, check=False)
        return done.stdout + done.stderr

    built_in = "adbridge.rules.cholesky"
    adds = install(tmp_path, "adds", "name='double'")
    assert "adds.py:3" in explained(adds, "double")
    assert "_cholesky.py" in explained(adds, built_in)
    message = explained(install(tmp_path, "collides", f"name={built_in!r}"), built_in).splitlines()[
        -1
    ]
    assert all(part in message for part in ("DuplicateError", "_cholesky.py:", "collides.py:3"))
    replaces = install(tmp_path, "replaces", f"name={built_in!r}, override=True")
    for first in "", "import replaces;":
        assert "replaces.py:3" in explained(replaces, built_in, first)
