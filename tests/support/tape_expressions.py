"""The tape's functions in use. `sp` is SciPy, and `a` is a well-conditioned matrix of 3 × 3."""

SPECIAL = (
    """erf erfc erfinv ndtr ndtri log_ndtr expit logit entr gamma gammaln digamma i0 i1 i0e i1e"""
)
MODES = "reflect constant nearest mirror wrap grid-constant grid-wrap grid-mirror".split()
HOLOMORPHIC = """negative positive reciprocal square sqrt exp exp2 expm1 log log2 log10 log1p
sin cos tan asin acos atan sinh cosh tanh asinh atanh abs conj real imag"""
# Each is a function of `xp` and two arrays of shape (3, 4).
ANY_DTYPE = [
    *(f"xp.{name}(x) * y" for name in HOLOMORPHIC.split()),
    *(f"xp.{name}(x, y[0])" for name in "add subtract multiply divide pow".split()),
    *(f"xp.{name}(x * y, axis=1, keepdims=True)" for name in "sum mean prod var std".split()),
    *(f"x.{name}() * y" for name in "sum mean prod var conj".split()),
    "xp.acosh(x + 1) - 2 / y + 2**x - (1 - y) ** 3",
    "xp.std(x * y, axis=(0, 1), correction=1)",
    "xp.cumulative_sum(x * y, axis=1, include_initial=True)",
    "xp.cumulative_prod(x, axis=-1) + xp.cumprod(y).reshape(3, 4)",
    "x[1:, ::-2] * y[None, -1, ..., :2]",
    "x[xp.asarray([0, 0, 2]), xp.asarray([1, 1, 3])] * y[xp.asarray([2, 2]), :3]",
    "xp.where(x.real > 0.5, x * x, y[0]) + xp.where(y.real > 0.5, 2.0, x)",
    "xp.concat([x, y[:1], xp.ones((2, 4))]) ** 2",
    "xp.concat([x, y], axis=None) ** 2",
    "xp.stack([x, y * x], axis=-1)",
    "xp.unstack(x, axis=1)[2] * y.T",
    "xp.permute_dims(xp.reshape(x * y, (2, 3, 2)), (2, 0, 1))",
    "xp.moveaxis(xp.expand_dims(x, axis=1) * y, 0, -1).mT",
    "xp.squeeze(x[:1], axis=0) * xp.broadcast_to(y, (2, 3, 4))",
    "xp.broadcast_arrays(x[0], y)[0] * y",
    "xp.flip(x, axis=0) * xp.roll(y, 5) * xp.roll(x, (1, 2), axis=(0, 1))",
    "xp.repeat(x, 2, axis=0) * xp.tile(y, (2, 1))",
    "xp.take(x, xp.asarray([3, 3, 0]), axis=1) * xp.tril(y[:, :3]) + xp.triu(x[:, 1:], k=1)",
    "xp.take_along_axis(x, xp.asarray([[0, 0], [1, 3], [2, 2]]), axis=1) ** 2",
    "xp.diff(x * y, n=2, prepend=x[:, :1]) + xp.diff(y, append=1.0)[:, 1:]",
    "x @ y.T",
    "x[0] @ y.T @ (x @ y[1])",
    "xp.matmul(xp.stack([x, y]), y.mT) @ x[:, 0]",
    "xp.tensordot(x, y, axes=([0], [0])) * xp.tensordot(x, y)",
    "xp.vecdot(x, y) + xp.dot(x, y[0]) + xp.outer(x[:, 0], y[:, 1])",
    "xp.linalg.trace(x * y, offset=1) * xp.diagonal(x)",
    "xp.linalg.solve(x[:, :3] + 3 * xp.eye(3), y)",
    "xp.linalg.solve(xp.stack([x, y])[..., :3] + 3 * xp.eye(3), y[:, 0])",
    "xp.linalg.inv(x[:, :3] * y[:, 1:] + 3 * xp.eye(3))",
    "xp.linalg.cholesky(x @ xp.conj(x).T + (y[:, :3] + xp.conj(y[:, :3]).T) / 9 + xp.eye(3))",
    "xp.linalg.cholesky(xp.stack([x, y]) @ xp.conj(xp.stack([x, y])).mT + xp.eye(3), upper=True)",
    *(f"xp.linalg.vector_norm(x * y, axis=1, ord={p})" for p in (1, 2, 3, "xp.inf", "-xp.inf")),
    "xp.linalg.norm(x * y) + xp.linalg.vector_norm(x, keepdims=True)",
    "xp.full_like(x, y[0, 0]) * x + xp.zeros_like(x) + xp.asarray([x[0, 0], 1.0, y[1, 1], 2.0])",
    'xp.einsum("ij,kj->ik", x, y) * xp.einsum("ii", a) + xp.einsum("ij,ij,i", x, y, x[:, 0])',
    'xp.einsum("...j,...j->...", x[:, None], y) + xp.einsum("ij,k->i", x, y[0], optimize=True)',
    'xp.einsum("iij,j->ji", a[..., None] * x[0], y[0]) * xp.einsum("ba,ba->ab", x[:1], y)',
    "xp.einsum(x, [0, 1], y, [2, 1], [2, 0]) * xp.einsum(x, [..., 1], y[0], [1])",
    "xp.kron(x[:2], y[0]) * xp.inner(x[0], y[1]) * xp.vdot(x, y)",
    "xp.cross(x[:, :3], y[0, 1:]) + xp.cross(x, y, axis=0)[:, 1:] * xp.linalg.cross(a, a.T)",
    *(
        f"xp.fft.{name}(x * y, 5, 0, 'ortho') * xp.fft.{name}(x, 3)[0, 0]"
        for name in ("fft", "ifft")
    ),
    *(f"xp.fft.{name}(x * y, (4, 3), norm='forward')" for name in ("fft2", "ifft2", "irfft2")),
    *(f"xp.fft.{name}(x * y, axes=(1, 0)) ** 2" for name in ("fftn", "ifftn", "irfftn")),
    *(f"xp.fft.irfft(x * y, {n}) * xp.fft.hfft(x, {n})" for n in (None, 3, 4, 9)),
    "xp.fft.fftshift(x) * xp.fft.ifftshift(y, axes=0)",
    *(
        f"xp.pad(x * y, ((1, 4), (2, 0)), {m!r}) ** 2"
        for m in "edge reflect symmetric wrap mean".split()
    ),
    "xp.pad(x, 1, constant_values=y[0, 0]) * xp.pad(y, (2, 0), constant_values=((1, 2), (3, 4)))",
    *(
        f"xp.convolve(x[0], y.ravel()[:5], {m!r}) * xp.correlate(x[1], y.ravel()[:5], {m!r})"
        for m in ("full", "same", "valid")
    ),
    *(f"sp.signal.convolve(x, y[:2, :2], {m!r})" for m in ("full", "same", "valid")),
    "xp.gradient(x * y)[0] * xp.gradient(y, 0.5, axis=1) + xp.trapezoid(x, y[0].real)[:, None]",
    "xp.hstack([x, y]) * xp.vstack([x[0], y[1:]])[:, :1] + xp.dstack([x, y]).reshape(3, 8)",
    "xp.column_stack([x[:, 0], y]) * xp.append(x, y[:, :1], 1) + xp.atleast_3d(x[0])[0, 1]",
    "xp.split(x, 2, 1)[1] * xp.hsplit(y, [1, 3])[1] + xp.array_split(x, 3, 1)[0]",
    "xp.vsplit(a, 3)[2].T",
    "xp.block([[a, x], [y[0], x[0, :3]]]) * xp.linalg.multi_dot([x[:, 0], a, y[:, 0]])",
    "xp.dsplit(x[..., None] * y[0], 2)[1] * xp.rollaxis(y[None], 0, 3)",
    "xp.diag(x[0], -1)[:3, :4] * xp.rot90(y, 3).T * xp.fliplr(x) + xp.flipud(y)",
    "xp.diag(x, 1)[:, None]",
    "xp.linspace(x[0], y[0, 0], 3) * xp.full((3, 4), y[1, 1]) * xp.meshgrid(x[0], y[:, 0])[0]",
    "xp.select([x.real > 0.6, y.real > 0.5], [x, y * y], 2.0) * xp.polyval(y[0], x)",
    "xp.sinc(x) + xp.nan_to_num(x * y) + xp.angle(x + 1j * y)",
    "xp.average(x, 1, y[0].real)[:, None]",
    "x.at[1:, ::2].set(y[0, :2]) * y.at[xp.asarray([0, 0, 2])].add(x) * x.at[0].multiply(y[1])",
    "x.at[xp.asarray([2, 0]), 1].set(y[0, :2])",
    "y.at[0, 1].set(2).at[1].subtract(x[0]).at[2].divide(x[1])",
    "xp.linalg.det(xp.stack([a, a @ a])) + xp.linalg.matrix_power(a, -3)[0, :2]",
    "(lambda r: r.sign * r.logabsdet)(xp.linalg.slogdet(-a))",
    "(lambda w, v: v * xp.sin(w) @ v.conj().T)(*xp.linalg.eigh(a @ a.conj().T))",
    "xp.linalg.eigvalsh(xp.stack([a + a.conj().T, x @ x.conj().T])) ** 2",
    *(
        f"(lambda u, s, vh: u * xp.sin(s) @ vh)(*xp.linalg.svd({m}, False))"
        for m in ("a", "x * y", "x.T")
    ),
    "xp.linalg.svdvals(xp.stack([x, y])) * xp.linalg.svd(a, compute_uv=False)",
    *(f"(lambda q, r: xp.sin(q) @ r)(*xp.linalg.qr({m}))" for m in ("a", "(x * y).T")),
    "xp.linalg.pinv(x) @ y + xp.linalg.pinv(xp.stack([x.T, y.T]))[1].T @ x",
    "(lambda r: r[0] * r[1] + r[3][:, None])(xp.linalg.lstsq(x.T, y.T[:, :2]))",
    *(f"xp.linalg.matrix_norm(xp.stack([x, y]), ord={p})" for p in ("'nuc'", 1, -2, "xp.inf")),
    "xp.linalg.norm(x * y, 2) * xp.linalg.norm(x[..., None] * y[0], -1, (2, 0), True)",
    "sp.linalg.solve_triangular(a, y, lower=True)",
    "sp.linalg.solve_triangular(a, x[:, 0], 'C')[:, None]",
    "sp.linalg.solve_triangular(a, x, 1, unit_diagonal=True)",
    "sp.special.logsumexp(x * y, 1, keepdims=True) * sp.special.logsumexp(x, b=y[0])",
]
REAL = [
    *(f"xp.{name}(x, y[0]) * x" for name in "hypot atan2 logaddexp maximum minimum".split()),
    *(f"xp.{name}(5 * x) * y" for name in "floor ceil trunc round sign cbrt".split()),
    *(f"xp.{name}(x * y, axis=0) * xp.{name}(x)" for name in ("max", "min")),
    "xp.copysign(x, y - 0.5) * y + (5 * x) % y * x + x // y * x",
    "xp.clip(x, 0.3, y) * xp.clip(y, min=0.5)",
    "xp.maximum(x, x) * xp.max(xp.stack([y, y]), axis=0)",
    "xp.sort(x, axis=0) * xp.sort(y, descending=True)",
    "xp.abs(x * (1 + 2j) + y) * y[xp.argmax(x[:, 0])]",
    *(f"xp.{name}(x, y[0]) * x" for name in "fmax fmin fmod logaddexp2".split()),
    "xp.deg2rad(x) * xp.degrees(y) + xp.radians(y) * xp.rad2deg(x)",
    "xp.sort(xp.partition(x, 1)[:, :2]) * xp.pad(y[:, :1], (0, 1), 'maximum')[:3]",
    *(f"xp.fft.rfft(x * y, {n}, 0) * xp.fft.ihfft(x, {n}, 0)" for n in (None, 2, 6)),
    "xp.fft.rfft2(x * y) * xp.fft.rfftn(x, norm='ortho')",
    "xp.interp(x, xp.sort(y[0]), y[1] * x[0], left=y[2, 0])",
    "xp.interp(3 * x, y[0], y[1], period=0.5)",
    "xp.gradient(x, xp.cumsum(y[0]), axis=1) * x.at[0].max(y[0]).at[1].min(y[1])",
    *(f"sp.special.{name}(x * y)" for name in SPECIAL.split()),
    *(f"sp.special.{name}(x, y[0])" for name in "xlogy xlog1py rel_entr beta".split()),
    *(f"sp.special.{name}(2.5, x * y)" for name in ("gammainc", "gammaincc")),
    "sp.special.betainc(2.5, 1.5, x * y) + sp.special.polygamma(2, x)",
    "sp.special.multigammaln(y + 2, 3)",
    "sp.special.softmax(x * y, axis=0) * sp.special.log_softmax(x, axis=1)",
    "sp.special.gammasgn(x) * xp.ptp(x, axis=0) * xp.float_power(x, y)",
    "xp.nansum(xp.where(x > 0.6, xp.nan, x * y), 0) * xp.nanmean(xp.where(y > 0.6, xp.nan, y))",
    "sp.ndimage.map_coordinates(x, [4 * y - 1, 4 * x], order=1, mode='nearest')",
]
# JAX lacks these, or their derivatives.
BY_DIFFERENCES = [
    *(
        f"sp.special.{name}(3 * x * y + 0.1)"
        for name in "j0 j1 y0 y1 k0 k1 erfcx rgamma log_expit psi loggamma exp1 expi".split()
    ),
    "sp.special.erfcinv(x) * sp.special.yn(2, y + 1) * sp.special.betaln(x, y)",
    "sp.special.sinc(y)",
    "xp.gradient(x, xp.cumsum(y[0]), axis=1, edge_order=2)",
    "xp.delete(x * y, 1, 1) ** 2",
    *(f"sp.ndimage.convolve(x, y[:2, :3], mode={m!r}, cval=0.5, origin=(0, 1))" for m in MODES[:5]),
    *(f"sp.ndimage.gaussian_filter(x * y, (1, 0.7), (0, 2), mode={m!r})" for m in MODES[:2]),
    "sp.ndimage.correlate(x, y[:2]) * sp.ndimage.convolve1d(x, y[0], 0)",
    "sp.ndimage.correlate1d(y, x[0])",
    "sp.ndimage.gaussian_filter1d(x, 1 + y[0, 0], order=1, radius=3)",
    "sp.ndimage.map_coordinates(x, [2 * y, 4 * x - 0.5])",
]
COMPLEX_BY_DIFFERENCES = [
    "(lambda w, v: v * w)(*xp.linalg.eig(a)) * xp.linalg.eigvals(a)",
    "(lambda q, r: xp.sin(q) @ r)(*xp.linalg.qr(x * y))",
    "(lambda u, s, vh: u[:, 3:] @ u[:, 3:].conj().T * s[0])(*xp.linalg.svd(x.T))",
    "(lambda u, s, vh: vh[3:].conj().T @ vh[3:])(*xp.linalg.svd(x * y))",
    "xp.linalg.cholesky(a) * xp.linalg.cholesky(a, upper=True).T * xp.linalg.eigvalsh(a)",
    "xp.linalg.pinv(x * y, 0.2) * xp.linalg.lstsq(x.T, y.T, 0.3)[0][0]",
    "xp.linalg.pinv(xp.stack([x.T, xp.eye(4, 3) + y.T / 9]), 0.2)",
    "xp.linalg.det(xp.stack([a, x[:, :1] * y[0, :3] + 1e-9 * a, x[:, :2] @ y[:2, :3]]))",
    "xp.linalg.eigh(a, 'L')[0] * xp.linalg.eigvalsh(a, 'U')",
    "sp.ndimage.convolve(x, y[:2]) * sp.ndimage.correlate(x, y[:2]) * sp.special.erf(x)",
]
