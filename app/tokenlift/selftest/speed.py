"""Times the engine on random weights, by the host's clock."""

import contextlib
import importlib.util
import itertools
import math
import random
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.engine import Engine
from tokenlift.engine.hardware import nvml_device
from tokenlift.engine.roofline import Roofline
from tokenlift.protocol.request import Progress, Request
from tokenlift.selftest.driving import SAMPLED, Driver
from tokenlift.selftest.profile import profile
from tokenlift.selftest.report import Row, Skipped
from tokenlift_kernels.cuda.backend import CudaBackend

_SETTLING_STEPS = 8
_NVML_S = 1.5  # NVML averages over up to a second


class Sizes(NamedTuple):
    batches: tuple[tuple[int, int], ...]  # requests, and the mean context of each
    num_steps: int
    prompts: tuple[int, ...]
    num_mixed: int
    mixed_median: int  # tokens of a prompt, and of a reply


class Speed:
    """Each public method is a section of the report. The first to run loads the model."""

    def __init__(self, config: EngineConfig, backend: CudaBackend, sizes: Sizes) -> None:
        self._config, self._backend, self._sizes = config, backend, sizes
        self._prompts: list[list[int]] = []

    @cached_property
    def _driver(self) -> Driver:
        return Driver(Engine(self._config, self._backend), self._config.model.vocab_size)

    def decode(self, roofline: Roofline) -> Iterator[Row]:
        for size, context in self._sizes.batches:
            limit_ms = 1000 * roofline.step_s(self._config.model, size, context)
            row: Row = {"batch": size, "context": context}
            try:
                yield row | self._time_decoding(size, context) | {"roofline_ms": limit_ms}
            except Skipped as reason:
                yield row | {"skipped": str(reason)}

    def repeats(self) -> Iterator[Row]:
        """The most that drafts can give: every one is right."""
        yield self._time_decoding(*self._sizes.batches[0], logit_bias={5: 100.0})

    def prefill(self) -> Iterator[Row]:
        for length in self._sizes.prompts:
            seconds = min(self._time([self._fresh(length, 1)]) for _ in range(2))
            yield {"tokens": length, "ms": 1000 * seconds, "tokens_per_s": length / seconds}

    def saturated(self) -> Iterator[Row]:
        seconds = self._time(requests := self._mixed())
        num_prompt = sum(len(one.prompt) for one in requests)
        num_output = sum(one.sampling.max_tokens for one in requests)
        yield {
            "requests": len(requests),
            "prompt_tokens": num_prompt,
            "output_tokens": num_output,
            "output_tokens_per_s": num_output / seconds,
            "all_tokens_per_s": (num_prompt + num_output) / seconds,
        }

    def profiles(self) -> Iterator[Row]:
        if not self._backend.gpu_uuid:
            raise Skipped("there is no GPU")
        for size, context in self._sizes.batches[:: len(self._sizes.batches) // 2]:
            with contextlib.suppress(Skipped), self._decoding(size, context) as steps:
                yield from profile(f"decode {size}", itertools.islice(steps, 16))
        longest = self._fresh(self._sizes.prompts[-1], 1)
        yield from profile("prefill", self._driver.steps([longest]))
        with contextlib.closing(self._driver.steps(self._mixed())) as steps:
            list(itertools.islice(steps, self._sizes.num_mixed // 5))  # until the batch is mixed
            yield from profile("saturated", itertools.islice(steps, 32))

    def nvml(self) -> Iterator[Row]:
        """What the breaker reads."""
        if not self._backend.gpu_uuid:
            raise Skipped("there is no GPU")
        if not importlib.util.find_spec("pynvml"):
            raise Skipped("nvidia-ml-py is not installed")
        import pynvml

        try:
            yield from self._readings(*nvml_device(self._backend.gpu_uuid))
        except pynvml.NVMLError as error:  # as on a MIG partition
            raise Skipped(f"NVML answers '{error}'") from None

    def _readings(self, nvml: Any, gpu: object) -> Iterator[Row]:
        loads = {
            "one request": [self._fresh(8, self._config.max_context - 8)],
            "saturated": self._mixed(),
        }
        for name, requests in loads.items():
            with contextlib.closing(self._driver.steps(requests)) as steps:
                next(steps)
                end = time.monotonic() + _NVML_S
                any(time.monotonic() > end for _ in steps)
                rates = nvml.nvmlDeviceGetUtilizationRates(gpu)
                yield {
                    "load": name,
                    "gpu_percent": rates.gpu,
                    "memory_percent": rates.memory,
                    "watts": nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
                    "clock_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
                }

    def _time_decoding(self, size: int, context: int, **rules: Any) -> Row:
        count = self._sizes.num_steps
        with self._decoding(size, context, **rules) as steps:
            started = time.perf_counter()
            timed = list(itertools.islice(steps, count))
            seconds = time.perf_counter() - started
        num_tokens = sum(len(one.tokens) for progress in timed for one in progress)
        return {"step_ms": 1000 * seconds / len(timed), "tokens_per_s": num_tokens / seconds}

    @contextlib.contextmanager
    def _decoding(
        self, size: int, context: int, **rules: Any
    ) -> Iterator[Iterator[list[Progress]]]:
        """The steps in which all decode. Their prompts are cached, so that they start together."""
        driver, num_steps = self._driver, self._sizes.num_steps
        num_tokens = size * (context + num_steps + self._config.page_size)
        pools = driver.engine.load().cache
        num_state_tokens = 2 * size * self._config.page_size * bool(self._config.model.recurrents)
        if num_tokens > pools[0].num_tokens or num_state_tokens > pools[-1].num_tokens:
            raise Skipped("its cache doesn't fit")
        num_settling = min(_SETTLING_STEPS, num_steps)
        length = context - num_settling - num_steps // 2
        longest = max(context for _, context in self._sizes.batches)
        self._prompts += [driver.prompt(longest) for _ in range(size - len(self._prompts))]
        prompts = [prompt[:length] for prompt in self._prompts[:size]]
        driver.finish(driver.request(prompt, 1) for prompt in prompts)
        count = self._config.max_context - length
        requests = [driver.request(prompt, count, **SAMPLED, **rules) for prompt in prompts]
        with contextlib.closing(driver.steps(requests)) as steps:
            begun: set[str] = set()
            while len(begun) < size:
                begun.update(one.request_id for one in next(steps))
            list(itertools.islice(steps, num_settling))
            yield steps

    def _mixed(self) -> list[Request]:
        """Lengths like a chat log's: log-normal, and at most eight times the median."""
        dice, median = random.Random(0), self._sizes.mixed_median

        def length() -> int:
            return min(math.ceil(median * dice.lognormvariate(0, 1)), 8 * median)

        return [self._fresh(length(), length()) for _ in range(self._sizes.num_mixed)]

    def _fresh(self, length: int, max_tokens: int) -> Request:
        return self._driver.request(self._driver.prompt(length), max_tokens, **SAMPLED)

    def _time(self, requests: list[Request]) -> float:
        started = time.perf_counter()
        for _ in self._driver.steps(requests):
            pass
        return time.perf_counter() - started
