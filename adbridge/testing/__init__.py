"""One line that checks an op everywhere. See docs/checking.md."""

from .._base.pickling import publish
from ._check import check_op

__all__ = ["check_op"]
publish(globals())
