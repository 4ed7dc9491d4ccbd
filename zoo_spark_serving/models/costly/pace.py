"""When the next request to a service may go, and whether the job can afford it.

This file only calculates. It is told the time and what happened, and ``ledger.py`` does the waiting.
"""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...core.errors import BudgetError

_SHARE = 0.96
"""We use this share of a given limit, since requests that leave evenly do not arrive evenly."""
_CATCH_UP_SECONDS = 0.02
"""A request that left late lets the next ones leave sooner, by up to this time."""
_FIRST_WINDOW = 16
_HARMLESS_LATENCY = 30.0
"""A server that queues shows its overload only as delay. The window grows while replies take less than this."""
_LONGEST_PAUSE = 60.0
"""The longest wait that we choose ourselves. A server's ``Retry-After`` may be longer."""
_FEWEST_TO_MEASURE = 8
"""A rate is worked out only from at least this many accepted requests."""
_MEMORY_SECONDS = 60.0
"""A rate that the server has accepted is remembered for this long."""


class Ending(str, enum.Enum):
    """How a request ended."""

    ANSWERED = "answered"
    REFUSED = "refused"
    """The server will not take what is in it."""
    THROTTLED = "throttled"
    UNAVAILABLE = "unavailable"
    """The service failed in a way that no row can cause."""
    DOUBTFUL = "doubtful"
    """Either the service or what is in the request is at fault."""
    UNSENT = "unsent"


@dataclass(frozen=True)
class Terms:
    """A service, and the user's limits on it."""

    service: str
    timeout: float
    concurrency: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    max_total_tokens: int | None = None

    @property
    def has_limits(self) -> bool:
        return any(
            (self.concurrency, self.requests_per_minute, self.tokens_per_minute, self.max_total_tokens)
        )


@dataclass(frozen=True)
class Receipt:
    """What became of one request."""

    ending: str
    tokens: int | None = 0
    """The tokens that it was billed for, or None if that is not known."""
    retry_after: float | None = None
    quotas: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For ``requests`` and ``tokens``: the server's limit, what remains of it, and the seconds until it resets."""


@dataclass(frozen=True)
class Departure:
    """What ``Pace`` needs to remember of a request until it ends."""

    at: float
    size: int
    tokens: float
    """The tokens that it was expected to take."""
    totals: Mapping[str, float]
    """All the requests and tokens that had been sent, including this one."""


@dataclass
class _Quota:
    """What is left of one of the limits that the server tells us in its headers."""

    limit: float
    left: float
    until: float
    period: float
    as_of: float
    """The number of the latest request that ``left`` takes account of."""


class Pace:
    """Keeps to the user's limits, and below those finds what the service can take.

    Three things hold a request back. The *window* bounds the requests in flight, and grows while replies come
    promptly. A *rate* spaces requests evenly; we learn one from 429s. The *quotas* come from the server's headers.
    """

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._given_rate = _SHARE * (terms.requests_per_minute or math.inf) / 60
        self._token_rate = _SHARE * (terms.tokens_per_minute or math.inf) / 60
        two_seconds = min((terms.requests_per_minute or 0) / 30, 256)
        self.window: float = terms.concurrency or max(_FIRST_WINDOW, two_seconds)
        self.in_flight = 0
        self._totals = {"requests": 0.0, "tokens": 0.0}
        self._quotas: dict[str, _Quota] = {}
        self._paused_until = self._next_request = self._next_tokens = -math.inf
        self._window_filled_at = self._rate_bound_at = self._window_cut_at = self._throttled_at = -math.inf
        self._tokens_for_size = 2.0  # It starts high, so that the first requests cannot overshoot by much.
        self._latency, self._best_latency, self._failing = 0.0, math.inf, 0.0
        self._learnt_rate = self._refused_rate = math.inf
        self._accepted, self._accepted_since = 0, math.inf
        self._accepted_rates: deque[tuple[float, float]] = deque()
        self._must_slow_down, self._throttled_in_a_row = False, 0

    def wait(self, now: float, size: int) -> float:
        """The seconds until a request of this size may go. It is infinite until one of those in flight has ended."""
        if self.in_flight >= int(self.window):
            self._window_filled_at = now
            return math.inf
        if self._next_request > now:
            self._rate_bound_at = now
        needed = {"requests": 1, "tokens": size * self._tokens_for_size}
        spent = (q.until for kind, q in self._quotas.items() if q.left < min(needed[kind], q.limit))
        return max(self._paused_until, self._next_request, self._next_tokens, *spent, now) - now

    def start(self, now: float, size: int) -> Departure:
        if self._must_slow_down:
            self._slow_down(now)
        tokens, earliest = size * self._tokens_for_size, now - _CATCH_UP_SECONDS
        self._next_request = max(self._next_request, earliest) + 1 / min(self._given_rate, self._learnt_rate)
        self._next_tokens = max(self._next_tokens, earliest) + tokens / self._token_rate
        for kind, amount in (("requests", 1), ("tokens", tokens)):
            if quota := self._quotas.get(kind):
                if now >= quota.until:
                    quota.left, quota.until, quota.as_of = (
                        quota.limit,
                        now + quota.period,
                        self._totals["requests"],
                    )
                quota.left -= amount
            self._totals[kind] += amount
        self.in_flight, self._accepted = self.in_flight + 1, self._accepted + 1
        self._accepted_since = min(self._accepted_since, now)
        return Departure(now, size, tokens, dict(self._totals))

    def finish(self, now: float, sent: Departure, receipt: Receipt) -> None:
        self.in_flight -= 1
        if receipt.tokens is not None:
            self._next_tokens += (receipt.tokens - sent.tokens) / self._token_rate
        if receipt.retry_after is not None:
            self._paused_until = max(self._paused_until, now + receipt.retry_after)
        for kind, (limit, remaining, reset) in receipt.quotas.items():
            known, number, reset = self._quotas.get(kind), sent.totals["requests"], min(reset, _LONGEST_PAUSE)
            if known is None or number > known.as_of:
                left = remaining - (self._totals[kind] - sent.totals[kind])
                self._quotas[kind] = _Quota(
                    limit, left, now + reset, max(reset, known.period if known else 0), number
                )
        has_failed = receipt.ending in (Ending.UNAVAILABLE, Ending.DOUBTFUL)
        self._failing += (has_failed - self._failing) / 32
        if receipt.ending == Ending.ANSWERED:
            self._answered(now, sent, receipt.tokens)
        elif receipt.ending == Ending.THROTTLED:
            self._throttled(now, sent, receipt.retry_after)
        elif has_failed and self._failing > 0.25 and sent.at > self._window_cut_at:
            self.window, self._window_cut_at = max(1, 0.7 * self.window), now

    def _answered(self, now: float, sent: Departure, tokens: int | None) -> None:
        self._throttled_in_a_row = 0
        if tokens and sent.size:
            self._tokens_for_size += (tokens / sent.size - self._tokens_for_size) / 4
        self._latency += (now - sent.at - self._latency) / (8 if self._latency else 1)
        self._best_latency = min(self._best_latency, self._latency)
        if self._latency > max(self._terms.timeout / 2, 2 * self._best_latency):
            self.window = max(1, self.window - 1)
        elif self._window_filled_at >= sent.at:
            is_prompt = self._latency <= max(
                min(_HARMLESS_LATENCY, self._terms.timeout / 4), 2 * self._best_latency
            )
            self.window = min(self.window + is_prompt, self._terms.concurrency or math.inf)
        if self._rate_bound_at >= sent.at:
            # The rate gains 10% a second, but only 1% near the rate at which the server last refused us.
            gain = 0.1 if self._learnt_rate < 0.9 * self._refused_rate else 0.01
            self._learnt_rate = min(self._learnt_rate + min(gain, self._learnt_rate / 20), self._given_rate)

    def _throttled(self, now: float, sent: Departure, retry_after: float | None) -> None:
        self._accepted -= sent.at >= self._accepted_since
        if (
            sent.at > self._throttled_at
        ):  # The 429s of the requests that were in flight together count as one.
            self._throttled_at, self._must_slow_down = now, True
            if retry_after is None:
                pause = min(0.25 * 2 ** min(self._throttled_in_a_row, 10), _LONGEST_PAUSE)
                self._paused_until = max(self._paused_until, now + pause)
            self._throttled_in_a_row += 1

    def _slow_down(self, now: float) -> None:
        """Lowers the rate when a pause has ended. Only then is it known how many requests were accepted."""
        rates, before = self._accepted_rates, min(self._learnt_rate, self._given_rate)
        if self._accepted >= _FEWEST_TO_MEASURE:
            rates.append((now, self._accepted / max(now - self._accepted_since, 1e-3)))
        while rates and rates[0][0] < now - _MEMORY_SECONDS:
            rates.popleft()
        if not rates:
            self.window = max(1, self.window / 2)
        elif math.isinf(before) or 2 * rates[-1][1] < before == self._given_rate:
            self._learnt_rate = rates[-1][1]
        else:
            # Some servers refuse a share of all requests, at any rate. The floor keeps those from halting the job.
            self._learnt_rate = min(before, max(0.85 * before, max(rate for _, rate in rates) / 2))
            self._refused_rate = before
        self._must_slow_down, self._accepted, self._accepted_since = False, 0, now


class TokenBudget:
    """``max_total_tokens``. Each request first reserves the most that it could take, so the sum stays within it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spent, self._reserved, self._holders = limit, 0, 0, 0
        self._hidden: int | None = None
        """The most by which a request has exceeded its own bound, as through a server's hidden system prompt."""

    def reserve(self, least: int, most: int) -> tuple[int, int] | None:
        """Returns the tokens that the request may use and those reserved for it, or None if it must wait.

        The last requests go one at a time, and may be allowed fewer than ``most``.
        """
        hidden = self._hidden or 0
        left = self._limit - self._spent - self._reserved - hidden
        if self._holders and (left < most or self._hidden is None):
            return None
        if left < least:
            raise BudgetError(
                f"the job has used {self._spent:,} of max_total_tokens={self._limit:,}, and the next request could "
                f"take {least + hidden:,} more at worst"
            )
        self._reserved, self._holders = self._reserved + min(most, left) + hidden, self._holders + 1
        return min(most, left), min(most, left) + hidden

    def settle(self, allowed: int, reserved: int, receipt: Receipt) -> None:
        """Charges the request. One whose tokens are not known is charged all that it had reserved."""
        tokens = reserved if receipt.tokens is None else receipt.tokens
        self._spent, self._reserved, self._holders = (
            self._spent + tokens,
            self._reserved - reserved,
            self._holders - 1,
        )
        if receipt.ending == Ending.ANSWERED:
            self._hidden = max(self._hidden or 0, tokens - allowed)
