import gc
import os
import sys
from collections import Counter
from importlib.metadata import version

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # three libraries share one GPU
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each compile job reads its modules afresh
os.environ.setdefault("OMP_NUM_THREADS", "1")  # or idle threads spin on other workers' cores
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or it takes 30 s to try the C++ compiler
if version("jaxlib").startswith("0.10."):  # XLA aborts at a flag that it does not know
    os.environ.setdefault(  # these halve the time that it takes to compile
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
    )

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """An empty one, unless a warmed cache is named, as for a GPU machine that has no compiler."""
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own  # the workers share it
    os.environ.setdefault("ADBRIDGE_CACHE", str(run / "kernels"))
    os.environ.setdefault("TRITON_CACHE_DIR", str(run / "triton"))


@pytest.fixture(autouse=True)
def jax_on_the_cpu(request):
    """JAX prefers a GPU where there is one, and so would move the tests of the CPU there."""
    with jax.default_device(None if request.node.get_closest_marker("gpu") else "cpu"):
        yield


@pytest.fixture
def stand_in(monkeypatch):
    import strict_cupy

    return strict_cupy.install(monkeypatch)


@pytest.fixture
def cupy(request):
    """The real one if there is a GPU."""
    from frameworks import HAS_GPU

    return pytest.importorskip("cupy") if HAS_GPU else request.getfixturevalue("stand_in")


def pytest_collection_modifyitems(items):
    from frameworks import HAS_GPU

    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs CuPy and an NVIDIA GPU"))


def pytest_collection_finish():
    """The frameworks' modules stay, so the garbage collector need not visit them again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def survivors_are_frozen():
    """So does most of what a file's tests leave, which is in the frameworks' caches."""
    yield
    gc.collect()
    gc.freeze()


_mirror_counts = Counter()


def pytest_sessionfinish(session):
    _mirror_counts.update(getattr(sys.modules.get("mirror"), "counts", {}))
    getattr(session.config, "workeroutput", {})["mirror"] = dict(_mirror_counts)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _mirror_counts.update(getattr(node, "workeroutput", {}).get("mirror", {}))


def pytest_terminal_summary(terminalreporter):
    if counts := [x for x in _mirror_counts.most_common() if x[1]]:
        terminalreporter.section("launches that were repeated for a GPU")
        for what, count in counts:
            terminalreporter.line(f"{count:6,} {what}")


def pytest_generate_tests(metafunc):
    """`fw` is every framework on every device; `device` is every device."""
    from frameworks import DEVICES, FRAMEWORKS, OUTSIDE_FRAMEWORKS

    if "fw" in metafunc.fixturenames:
        in_conformance = metafunc.definition.path.parent.name == "conformance"
        rows = [
            pytest.param(kind(device), id=f"{kind.name}-{device}", marks=DEVICES[device])
            for kind in FRAMEWORKS + OUTSIDE_FRAMEWORKS * in_conformance
            for device in kind.devices
        ]
        metafunc.parametrize("fw", rows)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [pytest.param(d, marks=m) for d, m in DEVICES.items()])
