import pytest

import interpreted_gpu
import mirror
from frameworks import HAS_GPU


@pytest.fixture(autouse=True)
def mirrored(request, monkeypatch):
    if request.node.get_closest_marker("converged"):
        monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    if marker := request.node.get_closest_marker("not_mirrored"):
        mirror.counts[f"tests left out, as {marker.args[0]}"] += 1
    else:
        mirror.install(monkeypatch, HAS_GPU)
