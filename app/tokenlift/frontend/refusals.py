"""Repeats a refusal for a moment, so that a flood isn't tokenized only to be refused."""

from tokenlift.protocol.errors import Refused

# A refusal's retry time is at least half the backlog. It is repeated for only this share of that
# time, so the backlog can't drain meanwhile and leave batch rows idle.
_SHARE_OF_RETRY, _LONGEST_S = 0.1, 1.0


class Refusals:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, str, int]] = {}

    def note(self, tenant: str, refusal: Refused, now: float) -> None:
        if refusal.is_for_backlog and refusal.retry_after_s > 1:  # 1 s is the floor, not a measure
            until = now + min(_SHARE_OF_RETRY * refusal.retry_after_s, _LONGEST_S)
            self._latest[tenant] = until, str(refusal), refusal.retry_after_s

    def forget(self) -> None:
        """Called when a request is cancelled, since the backlog may have gone with it."""
        self._latest.clear()

    def check(self, tenant: str, now: float) -> None:
        if (latest := self._latest.get(tenant)) and now < latest[0]:
            raise Refused(*latest[1:])
