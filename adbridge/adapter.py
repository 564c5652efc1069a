"""What an adapter implements, and the parts of the core that it may use.

docs/architecture.md explains how the pieces fit.
"""

from ._base.binomial import Checkpoints, Schedule
from ._base.containers import map_leaves
from ._base.flat import flat_function, listed, numbered
from ._base.masks import Mask, mask_of, pick, spread
from ._base.memory import (
    aligned_empty,
    device_of,
    on_device_of,
    on_gpu,
    read_only,
    require,
    shared_zeros,
)
from ._base.pickling import publish
from ._base.progress import Progress
from ._base.spec import Array, DType, as_dtype, bfloat16, is_bfloat16, is_inexact, spec_of
from ._base.static import remember, static_key
from ._base.structure import Container, Structure
from ._calls.batching import mapped
from ._calls.call import Call, FrameworkOps, Record, Rows, Target
from ._calls.results import Buffers
from ._calls.rule_call import RuleCall
from ._frameworks.adapter import Adapter
from ._frameworks.calculus import Calculus
from ._frameworks.dispatch import adapter_of
from ._frameworks.engine import CAPTURED, Comparison, Engine, Guest, Harness
from ._frameworks.loop import Leaves, Loop
from ._frameworks.trees import flatten, hidden_arrays
from ._ops.op import bind, guest_of, live_ops
from ._ops.stored import restore_call, store_call

__all__ = [
    "CAPTURED",
    "Adapter",
    "Array",
    "Buffers",
    "Calculus",
    "Call",
    "Checkpoints",
    "Comparison",
    "Container",
    "DType",
    "Engine",
    "FrameworkOps",
    "Guest",
    "Harness",
    "Leaves",
    "Loop",
    "Mask",
    "Progress",
    "Record",
    "Rows",
    "RuleCall",
    "Schedule",
    "Structure",
    "Target",
    "adapter_of",
    "aligned_empty",
    "as_dtype",
    "bfloat16",
    "bind",
    "device_of",
    "flat_function",
    "flatten",
    "guest_of",
    "hidden_arrays",
    "is_bfloat16",
    "is_inexact",
    "listed",
    "live_ops",
    "map_leaves",
    "mapped",
    "mask_of",
    "numbered",
    "on_device_of",
    "on_gpu",
    "pick",
    "read_only",
    "remember",
    "require",
    "restore_call",
    "shared_zeros",
    "spec_of",
    "spread",
    "static_key",
    "store_call",
]
publish(globals())
