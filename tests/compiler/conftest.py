import pytest

import interpreted_gpu
import mirror
import strict_cupy
from frameworks import HAS_GPU


@pytest.fixture(autouse=True)
def mirrored(request, monkeypatch):
    """With a real GPU, the `cuda` rows do this job."""
    if request.node.get_closest_marker("converged"):
        monkeypatch.setattr(interpreted_gpu.Module, "diverges", False)
    if not (HAS_GPU or request.node.get_closest_marker("not_mirrored")):
        mirror.install(monkeypatch)


@pytest.fixture
def stand_in(monkeypatch):
    return strict_cupy.install(monkeypatch)


@pytest.fixture
def cupy(request):
    """The real one if there is a GPU."""
    return pytest.importorskip("cupy") if HAS_GPU else request.getfixturevalue("stand_in")
