import pytest

import interpreted_gpu
import mirror
from frameworks import HAS_GPU


@pytest.fixture(autouse=True)
def mirrored(request, monkeypatch):
    if request.node.get_closest_marker("converged"):
        monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    if not request.node.get_closest_marker("not_mirrored"):
        mirror.install(monkeypatch, HAS_GPU)
