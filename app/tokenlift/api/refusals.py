"""Repeats a refusal for a moment, so that a flood isn't tokenized only to be refused."""

from tokenlift.protocol.errors import Refused

# `Retry-After` is half the backlog or more. So little of it passes that no place stands empty.
_SHARE_OF_RETRY, _LONGEST_S = 0.1, 1.0


class Refusals:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, str, int]] = {}

    def note(self, tenant: str, refusal: Refused, now: float) -> None:
        if refusal.is_for_backlog and refusal.retry_after_s > 1:  # 1 is also for a short one
            until = now + min(_SHARE_OF_RETRY * refusal.retry_after_s, _LONGEST_S)
            self._latest[tenant] = until, str(refusal), refusal.retry_after_s

    def forget(self) -> None:
        """A client has left, and the backlog may have gone with it."""
        self._latest.clear()

    def check(self, tenant: str, now: float) -> None:
        if (latest := self._latest.get(tenant)) and now < latest[0]:
            raise Refused(*latest[1:])
