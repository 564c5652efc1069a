"""Jacobians and Newton's method, for any framework's arrays. See docs/jacobians.md."""

from .._base.pickling import publish
from ._jacobian import PreparedJacobian, jacobian, prepare_jacobian
from ._newton import NewtonResult, newton
from ._patterns import Banded, BlockDiagonal, SparsityError

__all__ = [
    "Banded",
    "BlockDiagonal",
    "NewtonResult",
    "PreparedJacobian",
    "SparsityError",
    "jacobian",
    "newton",
    "prepare_jacobian",
]
publish(globals())
