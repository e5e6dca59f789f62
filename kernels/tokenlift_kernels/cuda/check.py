"""The check at start-up: for each op, the first kernel that agrees with the reference."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from tokenlift_kernels.cuda.backend import Choice
from tokenlift_kernels.cuda.device import Device, is_out_of_memory
from tokenlift_kernels.cuda.kernels import Kernels, Maker, candidates, ops_of
from tokenlift_kernels.cuda.pass_trial import PassTrial
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape

_T = TypeVar("_T")


class Verdict(NamedTuple):
    op: str
    source: str
    fault: str | None  # None: it passed

    @property
    def name(self) -> str:
        return f"{self.op} ({self.source})"


class Unusable(Exception):
    """No kernel can replace one that has failed."""


def fault_of(error: Exception) -> str:
    """A compiler's message can fill pages, and ends with its cause."""
    return f"{type(error).__name__}: {str(error).strip()[-600:]}"


def check(
    device: Device,
    dtype: torch.dtype,
    shape: Shape,
    preference: str,
    on_verdict: Callable[[Verdict], object],
) -> Choice:
    # Attention is also tried as if the GPU had two SMs. Small inputs then make work items as long
    # as those of a full batch, which go through the kernel's whole pipeline.
    small = copy.copy(device)
    small.num_processors = 2
    trials, kernels = Trials(device, dtype, shape), Kernels()
    for op in ops_of(shape):

        def try_out(make: Maker, op: str = op) -> Any:
            if op.endswith("attention") and device.num_processors > small.num_processors:
                trials.run(op, make(small))
            trials.run(op, kernel := make(device))
            return kernel

        makers = candidates(op, preference, shape, dtype, device.generation)
        attempts = {source: partial(try_out, make) for source, make in makers.items()}
        kernels = kernels.with_kernel(op, _first_to_pass(device, op, attempts, on_verdict))

    def try_pass(uses_graphs: bool) -> Choice:
        PassTrial(device, dtype, shape).run(choice := Choice(kernels, uses_graphs))
        return choice

    ways = {"graphs": partial(try_pass, True), "eager": partial(try_pass, False)}
    if not kernels.fit_in_graphs(shape):
        del ways["graphs"]
    return _first_to_pass(device, "whole_pass", ways, on_verdict)


def _first_to_pass(
    device: Device,
    op: str,
    attempts: Mapping[str, Callable[[], _T]],
    on_verdict: Callable[[Verdict], object],
) -> _T:
    for source, attempt in attempts.items():
        try:
            passed = attempt()
        except Exception as error:  # a compiler, a driver and an import each raise their own
            if is_out_of_memory(error):
                raise
            verdict = Verdict(op, source, fault_of(error))
        else:
            on_verdict(Verdict(op, source, None))
            return passed
        on_verdict(verdict)
        try:
            device.free_bytes()
        except RuntimeError:  # as after a bad address, when CUDA fails every further call
            raise Unusable(f"{verdict.name} has left the device unusable") from None
    raise Unusable(f"nothing that could run {op} agrees with the reference")
