"""What became of one request, on a real clock or a simulated one."""

from dataclasses import dataclass, field
from typing import Literal

from tokenlift.bench.schedule import Call
from tokenlift.config.settings import SloSettings

Outcome = Literal["completed", "refused", "failed", "cancelled"]


@dataclass
class Result:
    call: Call
    planned_at: float  # every latency counts from here, however late it was sent
    lag_s: float = 0.0
    ended_at: float = 0.0
    outcome: Outcome = "cancelled"
    error: str = ""
    token_times: list[float] = field(default_factory=list)  # one for each chunk of tokens
    text: str = ""
    num_prompt_tokens: int | None = None  # these are as the server reports them
    num_cached_tokens: int | None = None
    num_reported_tokens: int | None = None
    timings: dict[str, float] = field(default_factory=dict)
    is_degraded: bool = False

    @property
    def num_output_tokens(self) -> int:
        reported = self.num_reported_tokens
        return len(self.token_times) if reported is None else reported

    @property
    def ttft_s(self) -> float | None:
        """If the client gave up before the first token, this is the time that it had waited."""
        if self.token_times:
            return self.token_times[0] - self.planned_at
        return self.total_s

    @property
    def decode_s(self) -> float:
        return self.token_times[-1] - self.token_times[0] if self.token_times else 0.0

    @property
    def tpot_s(self) -> float | None:
        return self.decode_s / (self.num_output_tokens - 1) if self.num_output_tokens > 1 else None

    @property
    def total_s(self) -> float | None:
        is_timed = self.outcome in ("completed", "cancelled")
        return self.ended_at - self.planned_at if is_timed else None

    def meets(self, slo: SloSettings) -> bool:
        ttft_s, tpot_s = slo.seconds
        is_in_time = (self.ttft_s or 0) <= ttft_s and (self.tpot_s or 0) <= tpot_s
        return self.outcome == "completed" and is_in_time
