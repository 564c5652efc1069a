"""What an adapter implements, and the parts of the core that it may use.

docs/architecture.md explains how the pieces fit.
"""

from ._batching import mapped
from ._binding import bind
from ._calculus import Calculus
from ._call import Call, Mask, Record, Rows, Tracer, mask_of, pick, spread
from ._containers import map_leaves
from ._dispatch import Adapter, adapter_of
from ._memory import aligned_empty, device_of, on_device_of, on_gpu, read_only, require
from ._op import live_ops
from ._primal import Primal
from ._results import Buffers
from ._spec import Array, DType, as_dtype, bfloat16, is_bfloat16, is_inexact, spec_of
from ._static import static_key
from ._stored import restore_call, store_call

__all__ = [
    "Adapter",
    "Array",
    "Buffers",
    "Calculus",
    "Call",
    "DType",
    "Mask",
    "Primal",
    "Record",
    "Rows",
    "Tracer",
    "adapter_of",
    "aligned_empty",
    "as_dtype",
    "bfloat16",
    "bind",
    "device_of",
    "is_bfloat16",
    "is_inexact",
    "live_ops",
    "map_leaves",
    "mapped",
    "mask_of",
    "on_device_of",
    "on_gpu",
    "pick",
    "read_only",
    "require",
    "restore_call",
    "spec_of",
    "spread",
    "static_key",
    "store_call",
]
