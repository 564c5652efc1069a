"""Ready-made ops that people often lack on a GPU. They use only adbridge's public API."""

from .._base.pickling import publish
from ._cholesky import NotPositiveDefiniteError, cholesky
from ._masked_min import masked_min
from ._sparse import sparse_matvec
from ._to_device import to_device

__all__ = ["NotPositiveDefiniteError", "cholesky", "masked_min", "sparse_matvec", "to_device"]
publish(globals())
