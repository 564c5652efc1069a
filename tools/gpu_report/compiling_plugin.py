"""A pytest plug-in that runs the GPU tests' twins on the CPU, and compiles for a GPU as well."""

import os
from contextlib import suppress
from typing import Any

import pytest

from adbridge import Error
from adbridge.compiler._runtime.program import Program


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    items[:] = [x for x in items if {"cupy", "device", "fw", "stand_in"} & {*x.fixturenames}]


@pytest.fixture(autouse=True)
def compiled_for_a_gpu_too(monkeypatch: pytest.MonkeyPatch) -> None:
    import interpreted_gpu

    capability, for_cpu = os.environ["ADBRIDGE_CAPABILITY"], Program.family

    def for_both(program: Program, *launch: Any, **options: Any) -> Any:
        with suppress(Error):
            program.for_gpu(*launch[:4], capability=int(capability))  # type: ignore[misc]
        return for_cpu(program, *launch, **options)

    monkeypatch.setattr(Program, "family", for_both)
    monkeypatch.setattr(interpreted_gpu.Device, "compute_capability", capability)
