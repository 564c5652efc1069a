"""Ops by name. Packages add theirs through the entry-point group `adbridge.rules`."""

from ._base.pickling import publish
from ._ops.registry import get, names

__all__ = ["get", "names"]
publish(globals())
