"""The least time that this machine's memory and arithmetic allow a load to take."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness.engines import packed_share
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings


class Limits:
    """For one dense model. They drift with the host's other guests, so measure near their use."""

    def __init__(self, model: dict[str, str], multiplies_bytes: bool) -> None:
        config = resolve_config(parse_settings({"model": model}))
        self._spec, rates = config.model, _measure(config.threads)
        share = 1 if multiplies_bytes else packed_share(config.model.weight_dtype)
        self._weight_bytes = share * config.model.one_row_bytes
        self.bytes_per_s = rates.bytes_read
        self.products_per_s = rates.byte_products if multiplies_bytes else rates.int16_products

    def prefill_s(self, num_tokens: int) -> float:
        """Attention's arithmetic counts as free, here and in a decode step."""
        products_s = num_tokens * self._spec.num_layer_products / self.products_per_s
        return max(products_s, self._weight_bytes / self.bytes_per_s)

    def step_s(self, num_users: int, context: int) -> float:
        spec = self._spec
        num_bytes = self._weight_bytes + num_users * context * spec.cache_bytes_per_token
        num_products = num_users * (spec.num_layer_products + spec.head.num_weights)
        return max(num_bytes / self.bytes_per_s, num_products / self.products_per_s)


class _Rates(NamedTuple):
    bytes_read: float
    int16_products: float
    byte_products: float


def _measure(num_threads: int) -> _Rates:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "limits")
        flags = "-std=c++20", "-O2", "-march=native", "-pthread"
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return _Rates(*map(float, subprocess.check_output([program, str(num_threads)]).split()))
