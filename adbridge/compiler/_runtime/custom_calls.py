"""A launch as a custom call for XLA that carries its code, in a table for include/handlers.h."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from ..._base.spec import Spec
from .cpu import LaunchDescriptor, batch_of
from .gpu_steps import Kind, Step
from .handlers import xla_handlers
from .host import host, launcher_code

_FORMAT, _WORD = 1, 8
_HEAD_WORDS = 6
"""Of a `Table`."""


def _key(*parts: bytes) -> int:
    return int.from_bytes(hashlib.sha256(b"\0".join(parts)).digest()[:7])


def _words(content: bytes) -> np.ndarray:
    return np.frombuffer(content + bytes(-len(content) % _WORD), np.int64)


class ExportedCall:
    """For the CPU. Its launcher travels too, so later releases are free to change theirs."""

    scratch = None

    def __init__(self, descriptor: LaunchDescriptor) -> None:
        self._descriptor, (self.target, self.handler) = descriptor, xla_handlers()["cpu"]

    def mapped(self, buffers: Sequence[Spec], depth: int) -> ExportedCall:
        return ExportedCall(self._descriptor.mapped(buffers, depth))

    @property
    def attributes(self) -> dict[str, np.ndarray]:
        plan, launcher, here = self._descriptor.plan, launcher_code(), host()
        kernel, features = plan.code.binary, (x for x in here.features.split(",") if x[:1] == "+")
        needs = [here.triple, *features, *(x for x in here.vector_maths if x.encode() in kernel)]
        sizes = {"launcher_bytes": len(launcher), "kernel_bytes": len(kernel)}
        about = json.dumps({"owner": plan.owner, "needs": needs, **sizes}).encode()
        head = np.array([_FORMAT, _key(launcher, kernel), len(about)], np.int64)
        program = np.concatenate([head, _words(about + launcher + kernel)])
        return {"descriptor": self._descriptor.without_python, "program": program}


class GpuCall:
    def __init__(
        self,
        owner: str,
        choices: Sequence[Sequence[Step]],
        buffers: int,
        scratch: int,
        batch: tuple[Sequence[int], Sequence[Sequence[int]]] = ((), ()),
    ) -> None:
        """Each of the `choices` does the whole launch. Their last buffer has `scratch` bytes.
        `batch` is as `batch_of` gives it."""
        self._owner, self._choices, self._buffers, self._batch = owner, choices, buffers, batch
        self.scratch, (self.target, self.handler) = scratch, xla_handlers()["cuda"]

    def mapped(self, buffers: Sequence[Spec], depth: int) -> GpuCall | None:
        """The code counts on arrays that are aligned to 16 bytes."""
        sizes, strides = batch_of(buffers, depth)
        if any(stride % 16 for stride in itertools.chain(*strides)):
            return None
        strides = [[*(own + [0] * self._buffers)[: self._buffers - 1], 0] for own in strides]
        return GpuCall(self._owner, self._choices, self._buffers, self.scratch, (sizes, strides))

    @cached_property
    def attributes(self) -> dict[str, np.ndarray]:
        sizes, strides = self._batch
        numbers = [*sizes, *itertools.chain(*strides)]
        parts, places = list[np.ndarray](), dict[bytes, int]()
        first = _HEAD_WORDS + len(numbers) + len(self._choices)

        def added(part: np.ndarray) -> int:
            parts.append(part)
            return first + sum(map(len, parts[:-1]))

        def text(content: bytes) -> int:
            return places.get(content) or places.setdefault(content, added(_words(content + b"\0")))

        def encoded(step: Step) -> Iterable[int]:
            kind, grid, parameters, image = step
            words, pairs, starts = list[int](), list[int](), list[int]()
            for content, addresses in parameters:
                pairs += (n for place, buffer in addresses for n in (len(words) + place, buffer))
                starts.append(len(words))
                words += _words(content).tolist()
            launch = [0] * 10
            if image:
                code, name = image.cubin or image.ptx, image.name.encode()
                launch = [
                    _key(code, name),
                    text(code),
                    text(name),
                    *grid,
                    *image.block,
                    image.shared,
                ]
            return kind, len(words), len(pairs) // 2, len(starts), *launch, *words, *pairs, *starts

        steps = [[n for step in own for n in encoded(step)] for own in self._choices]
        numbers += [added(np.array([*own, Kind.END], np.int64)) for own in steps]
        owner = text(self._owner.encode(errors="replace"))
        body = np.concatenate([np.array(numbers, np.int64), *parts])
        head = [_FORMAT, _key(body.tobytes()), owner, self._buffers, len(sizes), len(self._choices)]
        return {"table": np.concatenate([np.array(head, np.int64), body])}
