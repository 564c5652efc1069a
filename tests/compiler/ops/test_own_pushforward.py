"""A hand-written pushforward need not be the kernel's, so no derived rule may stand in for it."""

import numpy as np
import pytest

from adbridge import NoRuleError
from cuda_ops import X, scale
from frameworks import assert_close

pytestmark = pytest.mark.slow


def with_a_surrogate():
    """Its value is x², and its pushforward that of x³ / 3."""
    op = scale(values=lambda x: {"n": x.size, "s": 1.0})
    op.pushforward(lambda x, out: x.value**2 * x.tangent)
    return op


@pytest.mark.parametrize("varies", ["the input", "the tangent"])
def test_its_reverse_derivative_follows_it_or_raises(fw, varies):
    op, (x, t) = with_a_surrogate(), fw.arrays(X, np.ones(8))
    assert_close(fw.jvp(op, [x], [t])[1], X**2)
    argument, expected = (0, 2 * X) if varies == "the input" else (1, X**2)
    try:
        found = fw.grad(lambda x, t: fw.jvp(op, [x], [t])[1].sum(), argument)(x, t)
    except NoRuleError:
        return
    assert_close(found, expected)


def test_a_rule_for_it_is_followed(fw):
    op, (x, t) = with_a_surrogate(), fw.arrays(X, np.full(8, 3.0))

    @op.jvp_op.pullback
    def _(x, t, out):
        return 2 * x.value * t.value * out.grad, x.value**2 * out.grad

    assert_close(fw.grad(lambda x: fw.jvp(op, [x], [t])[1].sum())(x), 6 * X)
