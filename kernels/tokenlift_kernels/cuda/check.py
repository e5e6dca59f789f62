"""The check at start-up: for each place, the first kernel that agrees with the reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tokenlift_kernels.cuda.backend import Choice
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import Candidates, Kernels, candidates
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape


class Verdict(NamedTuple):
    place: str
    source: str
    fault: str | None  # None: it passed

    @property
    def name(self) -> str:
        return f"{self.place} ({self.source})"


class Unusable(Exception):
    """No kernel can take the place of one that has failed."""


def check(
    device: Device,
    dtype: torch.dtype,
    shape: Shape,
    preference: str,
    tell: Callable[[Verdict], object],
) -> Choice:
    trials, kernels = Trials(device, dtype, shape), Kernels()
    for place in Kernels._fields:
        found = candidates(place, preference, shape, dtype, device)

        def try_out(kernel: Any, place: str = place) -> None:
            getattr(trials, place)(Kernels(**{place: kernel}))

        kernels = kernels._replace(**{place: _first_to_pass(device, place, found, try_out, tell)})

    ways: Candidates = {"graphs": lambda: Choice(kernels), "eager": lambda: Choice(kernels, False)}
    if not (kernels.decode_attention.is_capturable or kernels.prompt_attention.is_capturable):
        del ways["graphs"]
    choice: Choice = _first_to_pass(device, "whole_pass", ways, trials.whole_pass, tell)
    return choice


def _first_to_pass(
    device: Device,
    place: str,
    found: Candidates,
    try_out: Callable[[Any], None],
    tell: Callable[[Verdict], object],
) -> Any:
    for source, load in found.items():
        try:
            try_out(kernel := load())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler, a driver and an import each raise their own
            verdict = Verdict(place, source, f"{type(error).__name__}: {str(error).strip()[-600:]}")
        else:
            tell(Verdict(place, source, None))
            return kernel
        tell(verdict)
        try:
            device.free_bytes()
        except RuntimeError:  # as after a bad address, when CUDA fails every further call
            raise Unusable(f"{verdict.name} has left the device unusable") from None
    raise Unusable(f"nothing that could run {place} agrees with the reference")
