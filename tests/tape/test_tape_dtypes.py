"""Every function over every dtype: its value beside NumPy's, and its derivatives beside float64."""

import itertools
import re
import warnings

import ml_dtypes
import numpy as np
import pytest
import scipy

import adbridge
from adbridge import tape
from adbridge._base.containers import leaves
from adbridge._base.spec import is_inexact
from adbridge.tape import Variable
from adbridge.tape._namespace import FUNCTIONS

DTYPES = [*map(np.dtype, [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16])]
FLOATS = [*map(np.dtype, "efdF")]
PAIRS = {(a, a) for a in DTYPES} | {*itertools.product(FLOATS, DTYPES)}
PAIRS = sorted(PAIRS | {pair[::-1] for pair in PAIRS}, key=str)
CALLS = {
    "x, y": """add subtract multiply divide remainder fmod power float_power hypot logaddexp
        logaddexp2 arctan2 copysign maximum minimum fmax fmin floor_divide equal not_equal less
        less_equal greater greater_equal logical_and logical_or logical_xor bitwise_and bitwise_or
        bitwise_xor left_shift right_shift allclose isclose array_equal array_equiv result_type
        broadcast_arrays append matmul tensordot dot vecdot inner kron cross outer vdot linspace
        linalg.matmul linalg.tensordot linalg.vecdot linalg.cross signal.convolve ndimage.convolve
        ndimage.correlate special.xlogy special.xlog1py special.rel_entr special.beta
        special.betaln""",
    "x[0], y[1]": "convolve correlate meshgrid linalg.outer",
    "x, y[0]": "ndimage.convolve1d ndimage.correlate1d",
    "y[0], x": "polyval",
    "[x, y]": """concatenate stack vstack row_stack hstack dstack column_stack block
        linalg.multi_dot""",
    "a, y": "linalg.solve linalg.lstsq linalg.solve_triangular",
    "a": """linalg.inv linalg.cholesky linalg.eigh linalg.eigvalsh linalg.pinv linalg.qr linalg.svd
        linalg.svdvals linalg.det linalg.slogdet linalg.eig linalg.eigvals""",
    "x, 0": """sum mean prod var std max min ptp nansum nanmean cumsum cumprod expand_dims
        delete(x,0,0) partition(x,1)""",
    "x, 3": """split array_split vsplit hsplit repeat tile roll linalg.matrix_power
        linalg.norm(x,3,0)""",
    "x, 0, 1": "moveaxis swapaxes rollaxis",
    "2, x": "special.polygamma special.gammainc special.gammaincc special.yn",
    "x, 1": "ndimage.gaussian_filter ndimage.gaussian_filter1d special.multigammaln",
    "": """can_cast(x.dtype,y.dtype) argpartition(x,1) searchsorted(np.sort(x[0]),y)
        digitize(x,np.sort(y[0])) clip(x,y[0].min(),y[0].max()) where(x.real>y.real,x,y)
        astype(x,y.dtype) broadcast_to(x,(2,3,3)) reshape(x,-1) take(x,[0,0,2])
        take_along_axis(x,np.eye(3,dtype=int),0) full((2,),x[0,0]) full_like(x,y[0,0])
        pad(x,1,constant_values=y[0,0]) pad(x,1,"mean") pad(x,1,"maximum") diff(x,1,0,y)
        diff(x,append=1.0) select([x.real>y.real],[x],y[0,0]) dsplit(x[None],3) average(x,0,y)
        cumulative_sum(x,axis=0,include_initial=True) cumulative_prod(x,axis=1) cumsum(x,0,y.dtype)
        prod(x,0,y.dtype) sum(x,0,y.dtype) einsum("ij,kj",x,y) interp(x,np.sort(y[0]),y[1])
        interp(x,np.arange(0,250,99),y[1]) gradient(x,y[0],axis=0) gradient(x,y[0,0])
        trapezoid(x,y) trapezoid(x,dx=y[0,0]) special.betainc(2,3,x) special.logsumexp(x,0,y)
        ndimage.map_coordinates(x,y[:2]) linalg.norm(x,1) linalg.norm(x,np.inf,0)
        linalg.norm(x,0,0) linalg.matrix_power(x,1) linalg.matrix_power(x,0)
        linalg.cholesky(a+np.triu(y,1)) linalg.eigvalsh(a+np.triu(y,1))""",
}
"""The arguments of each function but those that take just `x`. `a` is positive definite."""
EXPRESSIONS = [
    name if "(" in name else f"{name}({arguments})"
    for arguments, names in CALLS.items()
    for name in names.split()
]
_NAMED = {expression.partition("(")[0] for expression in EXPRESSIONS}
EXPRESSIONS += [f"{name}(x)" for name in FUNCTIONS if name not in _NAMED and name != "empty_like"]
EXPRESSIONS += [f"{name}(x)" for name in "sum prod var diff gradient linalg.norm where".split()]


def sample(dtype, seed):
    """Integers are large enough to wrap. Floats are exact in every dtype, and all differ."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.permutation(np.arange(9) % 3 > 0).reshape(3, 3)
    if not is_inexact(dtype):
        top = min(np.iinfo(dtype).max, 250)
        return (
            rng.permutation([1, 2, 3, 5, 7, 40, top // 2, top - 9, top]).reshape(3, 3).astype(dtype)
        )
    real, imag = (rng.permutation(9).reshape(3, 3) / 16 + (9 + seed) / 64 for _ in range(2))
    return (real + 1j * imag / 2 if dtype.kind == "c" else real).astype(dtype)


def evaluate(expression, x, y):
    on_tape = [v for v in (x, y) if isinstance(v, Variable)]
    xp = adbridge.namespace(on_tape[0]) if on_tape else np
    sp = xp.scipy if on_tape else scipy
    names = {"np": np, "x": x, "y": y}
    if re.search(r"\(a\b", expression):
        small = x if is_inexact(x.dtype) else (x > 40).astype(x.dtype)
        names["a"] = small + small.T.conj() + np.diag([5, 9, 14]).astype(x.dtype)
    is_scipys = re.match(r"special|ndimage|signal|linalg.solve_tri", expression)
    return [
        *leaves(eval(f"module.{expression}", names | {"module": sp if is_scipys else xp})).values()
    ]


def epsilon(*dtypes):
    return max((float(ml_dtypes.finfo(t).eps) for t in dtypes if is_inexact(t)), default=0)


def differs(found, expected, tolerance):
    """Where the expected value is a number, and one that the result's dtype can hold."""
    found, expected = (np.asarray(getattr(x, "value", x)) for x in (found, expected))
    if found.shape != expected.shape or not is_inexact(found.dtype):
        return not np.array_equal(found, expected)
    limits = ml_dtypes.finfo(found.dtype)
    found, expected = found.astype(complex), expected.astype(complex)
    if not (abs(expected) < float(limits.max) ** 0.9).all():
        return False
    scale = abs(expected).max(initial=0) + max(float(limits.tiny) / float(limits.eps), 1e-3)
    return not (abs(found - expected) <= tolerance * scale).all()


def derivatives(expression, *operands):
    """In both modes, with respect to those that are floats."""
    places = [i for i, x in enumerate(operands) if is_inexact(x.dtype)]

    def f(*floats):
        given = (dict(zip(places, floats, strict=True)).get(i, x) for i, x in enumerate(operands))
        return [
            y
            for y in evaluate(expression, *given)
            if isinstance(y, Variable) and is_inexact(y.dtype)
        ]

    def seed(x):
        return ((np.arange(x.size) % 5 + 1) / 4).reshape(x.shape).astype(x.dtype)

    floats = [operands[i] for i in places]
    values, pull = tape.vjp(f, *floats)
    tangents = tape.jvp(f, floats, [*map(seed, floats)])[1]
    assert [t.dtype for t in tangents] == [y.dtype for y in values]
    gradients = pull([*map(seed, values)])
    assert [g.dtype for g in gradients] == [x.dtype for x in floats]
    return [*gradients, *tangents]


def faults(expression, x, y):
    try:
        expected = evaluate(expression, x, y)
    except (TypeError, ValueError, RuntimeError, ArithmeticError):
        return  # NumPy has no such function of these dtypes
    if expression.startswith("ndimage") and not is_inexact(x.dtype):
        expected = evaluate(expression, x.astype(float), y)  # as docs/tape.md says
    dtypes = [getattr(value, "dtype", type(value)) for value in expected]
    tolerance = 16 * epsilon(*(t for t in dtypes if isinstance(t, np.dtype)))
    if any(z.dtype.char in "efF" for z in (x, y)):  # some of NumPy's steps may be in float32
        tolerance = max(tolerance, 16 * epsilon(np.dtype("f")))
    is_numpys = DTYPES[-1] not in (x.dtype, y.dtype)  # NumPy's dtypes for bfloat16 follow no rule
    tolerance = tolerance if is_numpys else 16 * epsilon(DTYPES[-1])
    if expression.startswith("gradient(x,y[0],") and y.dtype.char in "?e":
        return  # NumPy takes the coordinates' differences in that dtype
    if "solve_triangular" in expression and not is_numpys:
        return  # SciPy drops the other operand's imaginary part
    mapped = not re.match(r"(flat)?nonzero|argwhere|where\(x\)|real_if|.*lstsq", expression)
    ways = {"": evaluate(expression, Variable(x), Variable(y))}
    if mapped and isinstance(expected[0], np.ndarray | np.generic):
        rows = tape.vmap(lambda *xy: evaluate(expression, *xy))(x[None], y[None])
        ways[" under vmap"] = [row[0] for row in rows]
    for way, found in ways.items():
        if [getattr(value, "dtype", type(value)) for value in found] != dtypes and is_numpys:
            yield f"dtype{way}: {[getattr(value, 'dtype', 0) for value in found]}, not {dtypes}"
        elif any(differs(a, b, tolerance) for a, b in zip(found, expected, strict=True)):
            yield f"value{way}"
    wide = [
        z.astype(np.promote_types(z.dtype, float)) if is_inexact(z.dtype) else z for z in (x, y)
    ]
    has_no_rule = re.search("psi|digamma", expression) and x.dtype.kind == "c"
    if epsilon(x.dtype, y.dtype) and not has_no_rule:
        pairs = zip(derivatives(expression, x, y), derivatives(expression, *wide), strict=True)
        tolerance = max(tolerance, 16 * epsilon(x.dtype, y.dtype))
        if any(differs(a, b, tolerance) for a, b in pairs):
            yield "derivative"


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_every_dtype(expression):
    if expression.startswith("row_stack") and not hasattr(np, "row_stack"):
        pytest.skip("NumPy has removed it")
    is_binary = re.search(r"\(.*\by\b", expression)
    found = []
    with warnings.catch_warnings(action="ignore"):
        for first, second in PAIRS if is_binary else zip(DTYPES, DTYPES, strict=True):
            for fault in faults(expression, sample(first, 0), sample(second, 1)):
                found.append(f"{first}, {second}: {fault}")
    assert not found


LONG_SUMS = {
    "broadcasting": lambda w, n: np.ones((n, 2), w.dtype) * w,
    "broadcast_to": lambda w, n: np.broadcast_to(w, (n, 2)),
    "an index that repeats": lambda w, n: w[np.arange(2 * n) % 2],
    "tile": lambda w, n: np.tile(w, n),
    "pad": lambda w, n: np.pad(w, n - 1, "edge"),
    "vmap": lambda w, n: tape.vmap(lambda x: x * w)(np.ones((n, 2), w.dtype)),
    "einsum": lambda w, n: np.einsum("ij,j->ij", np.ones((n, 2), w.dtype), w),
    "matmul": lambda w, n: np.ones((n, 2), w.dtype) @ w,
    "a batch of products": lambda w, n: np.ones((n, 1, 2), w.dtype) @ w[:, None],
    "cumsum": lambda w, n: np.cumsum(np.concatenate([w[None], np.zeros((n - 1, 2), w.dtype)]), 0),
    "a loop": lambda w, n: np.stack([w * 1 for _ in range(n)]),
    "a loop over elements": lambda w, n: np.stack([w[i % 2] for i in range(2 * n)]),
}
"""Each uses both elements of `w` so many times."""


@pytest.mark.parametrize("kind", LONG_SUMS)
@pytest.mark.parametrize(("dtype", "n"), [("float16", 3000), ("bfloat16", 600), ("float32", 2**21)])
def test_a_long_sum_of_gradients_does_not_stall(kind, dtype, n):
    n, w = min(n, 3000) if "loop" in kind else n, np.ones(2, dtype)
    if (kind, dtype) == ("einsum", "bfloat16"):
        pytest.skip("NumPy's einsum takes no bfloat16")
    share = float(np.array(0.1, dtype))
    value, pull = tape.vjp(lambda w: LONG_SUMS[kind](w, n), w)
    (gradient,) = pull(np.full(value.shape, share, value.dtype))
    tolerance = max(epsilon(w.dtype), 1e-4 if "matmul" in kind or "products" in kind else 1e-5)
    np.testing.assert_allclose(gradient.astype(float), n * share, rtol=tolerance)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x.sum(0), 3000),
        (lambda x: x.mean(0), 1),
        (lambda x: x.max(0), 1),
        (lambda x: np.cumsum(x, 0)[-1], 3000),
        (lambda x: np.einsum("ij->j", x), 3000),
        (lambda x: np.nansum(x, 0), 3000),
        (lambda x: tape.at(np.zeros((1, 2), "f2"))[np.zeros(3000, int)].add(x)[0], 3000),
    ],
)
def test_a_long_sum_of_tangents_does_not_stall(f, expected):
    ones = np.ones((3000, 2), np.float16)
    np.testing.assert_allclose(tape.jvp(f, (ones,), (ones,))[1], expected, rtol=2e-3)


def test_the_mean_of_more_halves_than_a_half_can_count():
    gradient = tape.grad(lambda x: x.mean().astype("f4") * 1000)(np.ones(100_000, "f2"))
    np.testing.assert_allclose(gradient, 0.01, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_product_stays_in_range_where_numpys_does(dtype):
    x = np.tile(np.array([16, 1 / 16], dtype), 1024)
    for f in np.prod, lambda x: np.cumprod(x)[-1], lambda x: tape.vmap(np.prod)(x[None])[0]:
        value, gradient = tape.value_and_grad(f)(x)
        assert value == 1
        np.testing.assert_array_equal(gradient, 1 / x)
