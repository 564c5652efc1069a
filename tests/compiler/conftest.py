import pytest

import interpreted_gpu
import mirror
from adbridge.compiler._ops.invocation import Invocation
from frameworks import HAS_GPU


@pytest.fixture(autouse=True)
def mirrored(request, monkeypatch):
    """With a real GPU, the `cuda` rows do this job."""
    if request.node.get_closest_marker("converged"):
        monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    if not (HAS_GPU or request.node.get_closest_marker("not_mirrored")):
        monkeypatch.setattr(Invocation, "descriptor", mirror.descriptor)
