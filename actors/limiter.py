"""The actor that decides when a model may be asked: concurrency, rates, retries and Retry-After.

It has one lane for each model in use, which all sessions share. A permit covers one request.
"""

import asyncio
from collections import OrderedDict
from typing import Any, TypeAlias

from .kernel.actor import LoopActor, Ref
from .kernel.core import Kernel
from .kernel.future import Future
from .message import Frozen
from .model import Model

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 120.0
"""A provider that asks for a longer wait is out of quota, and the user should hear of it."""
TIMER_SLACK_SECONDS = 0.01
"""How much lost time pacing may make up, so that late timers do not lower a high rate."""
MAX_PATIENCE = 16
LANE_MEMORY_SECONDS = 60.0

Holder: TypeAlias = Ref | str
"""An agent, or a unique name for one that is in another process."""


class Quota(Frozen, frozen=True):
    """The limits that one topology puts on a model. Requests whose `model` is the same object share a lane."""

    model: Model
    max_concurrency: int
    max_retries: int
    rpm: float | None = None
    tpm: float | None = None

    @property
    def lane(self) -> int:
        return id(self.model)


class Permit(Frozen, frozen=True):
    """Answered when the holder may send one request, of about this many tokens."""

    holder: Holder
    quota: Quota
    tokens: int


class Setback(Frozen, frozen=True):
    """The request failed, but might not again. Answered with the seconds to wait before a new `Permit`, or None."""

    holder: Holder
    throttled: bool
    retry_after: float | None


class Release(Frozen, frozen=True):
    """The holder needs nothing more, whether it was waiting or had a permit. `tokens` is what a reply really took."""

    holder: Holder
    tokens: int | None = None


class _Tick(Frozen, frozen=True):
    lane: int


class _Ticket:
    """One model turn, through all its tries."""

    def __init__(self, request: Permit) -> None:
        self.request = request
        self.held = False
        self.setbacks = 0
        self.successes_seen = 0


class _Lane:
    def __init__(self, model: Model, now: float) -> None:
        # Kept alive, or a new model could get its id and inherit its waits.
        self.model = model
        self.queue: OrderedDict[_Ticket, Future[None]] = OrderedDict()
        self.tickets = 0
        self.running = 0
        self.successes = 0
        self.timer: asyncio.TimerHandle | None = None
        self.used_at = self.quiet_until = self.next_request = self.next_tokens = now
        # Once the provider has throttled, `window` is how many requests it seems to take at once. It widens by one
        # after `patience` windows of successes. Patience doubles when a widening is throttled, and halves only when
        # one has held until the next, since each wrong guess costs the whole lane a wait.
        self.window: int | None = None
        self.patience = 1
        self.widened = False
        self.streak = 0

    @property
    def opens_at(self) -> float:
        return max(self.quiet_until, self.next_request, self.next_tokens)

    def throttle(self, now: float, seconds: float) -> None:
        if now >= self.quiet_until:
            self.patience = min(self.patience * 2, MAX_PATIENCE)
        self.quiet_until = max(self.quiet_until, now + seconds)
        self.window = max(1, min(self.running, self.window or self.running))
        self.widened = False
        self.streak = 0

    def succeed(self) -> None:
        self.successes += 1
        self.streak += 1
        if self.window is not None and self.streak >= self.window * self.patience:
            self.window += 1
            if self.widened:
                self.patience = max(1, self.patience // 2)
            self.widened = True
            self.streak = 0


class Limiter(LoopActor):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._lanes: dict[int, _Lane] = {}
        self._tickets: dict[Holder, _Ticket] = {}

    def on_receive(self, message: Frozen) -> Any:
        match message:
            case Permit():
                self._enqueue(message)
            case Setback():
                return self._set_back(message)
            case Release():
                self._release(message)
            case _Tick(key) if key in self._lanes:
                self._admit(key)
        return None

    def on_stop(self) -> None:
        for lane in self._lanes.values():
            if lane.timer:
                lane.timer.cancel()

    def _enqueue(self, request: Permit) -> None:
        key = request.quota.lane
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane(request.quota.model, self.kernel.loop.time()))
        ticket = self._tickets.get(request.holder)
        again = ticket is not None
        if ticket is None:
            ticket = self._tickets[request.holder] = _Ticket(request)
            lane.tickets += 1
        lane.queue[ticket] = self.defer()
        lane.queue.move_to_end(ticket, last=not again)
        self._admit(key)

    def _set_back(self, setback: Setback) -> float | None:
        ticket = self._tickets[setback.holder]
        quota = ticket.request.quota
        lane = self._lanes[quota.lane]
        ticket.held = False
        lane.running -= 1
        # While the provider answers others, being throttled is only a queue, and does not use up this turn's tries.
        if not (setback.throttled and lane.successes > ticket.successes_seen and ticket.setbacks):
            ticket.setbacks += 1
        ticket.successes_seen = lane.successes
        seconds = setback.retry_after
        if seconds is None:
            seconds = min(FIRST_BACKOFF_SECONDS * 2 ** min(ticket.setbacks - 1, 16), MAX_BACKOFF_SECONDS)
            seconds *= 1 - self.kernel.random.random() / 4
        bearable = seconds <= MAX_RETRY_AFTER_SECONDS
        if setback.throttled and bearable:
            lane.throttle(self.kernel.loop.time(), seconds)
        self._admit(quota.lane)
        return seconds if bearable and ticket.setbacks <= quota.max_retries else None

    def _release(self, release: Release) -> None:
        ticket = self._tickets.pop(release.holder)
        quota = ticket.request.quota
        lane = self._lanes[quota.lane]
        lane.tickets -= 1
        lane.running -= ticket.held
        lane.used_at = self.kernel.loop.time()
        lane.queue.pop(ticket, None)
        if release.tokens is not None:
            lane.succeed()
            if quota.tpm and release.tokens:
                lane.next_tokens += (release.tokens - ticket.request.tokens) * 60 / quota.tpm
        self._admit(quota.lane)

    def _admit(self, key: int) -> None:
        lane = self._lanes[key]
        now = self.kernel.loop.time()
        if lane.timer:
            lane.timer.cancel()
            lane.timer = None
        while lane.queue:
            ticket = next(iter(lane.queue))
            quota = ticket.request.quota
            if lane.running >= min(quota.max_concurrency, lane.window or quota.max_concurrency):
                return
            if now < lane.opens_at:
                lane.timer = self.tell_later(lane.opens_at - now, _Tick(key))
                return
            # Requests are spread evenly, because providers enforce a minute's limit over shorter spans too.
            if quota.rpm:
                lane.next_request = max(lane.next_request, now - TIMER_SLACK_SECONDS) + 60 / quota.rpm
            if quota.tpm:
                lane.next_tokens = max(lane.next_tokens, now - TIMER_SLACK_SECONDS)
                lane.next_tokens += ticket.request.tokens * 60 / quota.tpm
            ticket.held = True
            lane.running += 1
            lane.queue.pop(ticket).set()
        if not lane.tickets:
            forget_at = max(lane.opens_at, lane.used_at + LANE_MEMORY_SECONDS if lane.window else 0)
            if now < forget_at:
                lane.timer = self.tell_later(forget_at - now, _Tick(key))
            else:
                del self._lanes[key]
