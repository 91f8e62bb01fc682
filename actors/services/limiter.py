"""The actor that decides when a model may be asked: concurrency, rates, retries, outages and cache warm-up.

It has one bucket for each model in use, which all sessions share. A permit covers one request.
"""

import asyncio
from collections import OrderedDict
from typing import Any, Literal, TypeAlias

from ..kernel.actor import Ref, Service, Stop, tell
from ..kernel.dispatcher import Kernel
from ..kernel.future import Future
from ..message import Frozen
from .metrics.figures import AddMeter
from .prefixes import Prefixes

FIRST_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8.0
FIRST_THROTTLED_SECONDS = 1.0
MAX_THROTTLED_SECONDS = 60.0
"""The backoff after a 429 with no Retry-After grows to this, because providers count their limits by the minute."""
MAX_RETRY_AFTER_SECONDS = 120.0
"""A provider that asks for a longer wait is out of quota, and the user should hear of it."""
TIMER_SLACK_SECONDS = 0.01
"""How much lost time pacing may make up, so that late timers do not lower a high rate."""
MAX_GROWTH_DELAY = 16
BUCKET_MEMORY_SECONDS = 60.0
FAILURES_OF_AN_OUTAGE = 5
"""After this many failures in a row, among all of its requests, a model counts as down."""
DOWN_SECONDS = 15.0
"""How long requests with a fallback skip a model that is down, before one of them probes it."""

Holder: TypeAlias = Ref | str
"""An agent, or a unique name for one that is in another process."""


class Quota(Frozen, frozen=True):
    """The limits that one topology puts on a model. Requests with the same `bucket` count against each other."""

    bucket: int
    max_concurrency: int
    max_retries: int
    rpm: float | None = None
    tpm: float | None = None


Grant: TypeAlias = Literal["go", "go and cache", "down"]


class AcquirePermit(Frozen, frozen=True):
    """Answered with a `Grant` when the holder may send one request, of about this many tokens.

    Only a request that `has_fallback` is told that the model is down.
    """

    holder: Holder
    quota: Quota
    tokens: int
    has_fallback: bool = False
    prefixes: tuple[bytes, ...] = ()
    """The digests of the request's prefixes that the provider could cache."""
    caches: bool = False
    """Whether the request asks for caching anyway. If not, the grant tells it to when another request shares one."""


class ReplyStarted(Frozen, frozen=True):
    """The reply has begun, so what the request has cached can be read."""

    holder: Holder


class RequestFailed(Frozen, frozen=True):
    """The request failed, but a retry may work. Answered with the seconds to wait first, or None to give up."""

    holder: Holder
    throttled: bool
    retry_after: float | None
    unavailable: bool = False
    """Whether retrying is useless for all requests, as when credit has run out."""


class ReleasePermit(Frozen, frozen=True):
    """Return a permit, or leave the queue for one. `tokens` is the real usage, if there was a reply."""

    holder: Holder
    tokens: int | None = None


class GetLoad(Frozen, frozen=True):
    """Answered with each bucket's key, how many of its requests have a permit, and how many have none."""


class Permitted(Frozen, frozen=True, gc=False):
    """To each meter: a request has got its permit after this long."""

    bucket: int
    seconds: float


class Throttled(Frozen, frozen=True, gc=False):
    """To each meter: the provider has asked for less traffic."""

    bucket: int


class _Tick(Frozen, frozen=True):
    bucket: int


class _HoldExpired(Frozen, frozen=True):
    bucket: int
    prefix: bytes
    deadline: float


class _Turn:
    """One model turn, through all its tries."""

    reply: Future[Grant]
    asked_at: float

    def __init__(self, request: AcquirePermit, successes: int) -> None:
        self.request = request
        self.has_permit = self.caching = False
        self.failures = 0
        self.successes_seen = successes


class _Bucket:
    def __init__(self, now: float) -> None:
        self.queue: OrderedDict[_Turn, None] = OrderedDict()
        self.prefixes: Prefixes[_Turn] = Prefixes()
        self.holds: dict[tuple[bytes, float], asyncio.TimerHandle] = {}
        self.failures_in_a_row = 0
        self.down_until: float | None = None
        self.turns = 0
        self.running = 0
        self.successes = 0
        self.timer: asyncio.TimerHandle | None = None
        self.used_at = self.quiet_until = self.next_request = self.next_tokens = now
        # After a 429, `window` caps concurrency at what the provider seems to accept. It grows by one after
        # `growth_delay` full windows of successes. That delay doubles with each 429, since a wrong guess makes all
        # requests wait, and halves after two increases in a row without one.
        self.window: int | None = None
        self.growth_delay = 1
        self.widened = False
        self.streak = 0

    @property
    def opens_at(self) -> float:
        return max(self.quiet_until, self.next_request, self.next_tokens)

    def throttle(self, now: float, seconds: float) -> None:
        if now >= self.quiet_until:
            self.growth_delay = min(self.growth_delay * 2, MAX_GROWTH_DELAY)
        self.quiet_until = max(self.quiet_until, now + seconds)
        self.window = max(1, min(self.running, self.window or self.running))
        self.widened = False
        self.streak = 0

    def succeed(self) -> None:
        self.successes += 1
        self.failures_in_a_row, self.down_until = 0, None
        self.streak += 1
        if self.window is not None and self.streak >= self.window * self.growth_delay:
            self.window += 1
            if self.widened:
                self.growth_delay = max(1, self.growth_delay // 2)
            self.widened = True
            self.streak = 0

    def requeue(self, turns: list[_Turn]) -> None:
        """Put the turns that were held for a prefix back at the front, where they were."""
        for turn in reversed(turns):
            self.queue[turn] = None
            self.queue.move_to_end(turn, last=False)

    def settle(self, turn: _Turn, now: float, *, answered: bool) -> None:
        if prefixes := turn.request.prefixes:
            self.requeue(self.prefixes.settle(turn, prefixes, now, written=answered and turn.caching))

    def go_down(self, now: float) -> None:
        """Mark the model as down, and tell the waiting requests that have a fallback."""
        if self.down_until is None:
            self.requeue(self.prefixes.release_all())
            for turn in [turn for turn in self.queue if turn.request.has_fallback]:
                del self.queue[turn]
                turn.reply.resolve("down")
        self.down_until = now + DOWN_SECONDS

    def cancel_timers(self) -> None:
        for timer in filter(None, (self.timer, *self.holds.values())):
            timer.cancel()


class Limiter(Service):
    def __init__(self, kernel: Kernel, parent: Ref) -> None:
        super().__init__(kernel, parent)
        self._buckets: dict[int, _Bucket] = {}
        self._turns: dict[Holder, _Turn] = {}
        self._meters: list[Ref] = []

    def on_receive(self, message: Frozen) -> Any:
        match message:
            # The most frequent messages are matched by type, since a class pattern costs as much as a call.
            case _ if type(message) is AcquirePermit:
                self._enqueue(message)
            case _ if type(message) is ReleasePermit:
                self._release(message)
            case RequestFailed():
                return self._retry_after(message)
            case ReplyStarted(holder):
                turn, now = self._turns[holder], self.kernel.loop.time()
                self._buckets[turn.request.quota.bucket].settle(turn, now, answered=True)
                self._admit(turn.request.quota.bucket, now)
            case _HoldExpired(key, prefix, deadline) if bucket := self._buckets.get(key):
                bucket.holds.pop((prefix, deadline), None)
                bucket.requeue(bucket.prefixes.expire(prefix, deadline))
                self._admit(key, self.kernel.loop.time())
            case _Tick(key) if key in self._buckets:
                self._admit(key, self.kernel.loop.time())
            case AddMeter(meter):
                self._meters.append(meter)
            case GetLoad():
                return tuple((key, each.running, each.turns - each.running) for key, each in self._buckets.items())
            case Stop():
                self.terminate()
        return None

    def clean_up(self) -> None:
        for bucket in self._buckets.values():
            bucket.cancel_timers()

    def _enqueue(self, request: AcquirePermit) -> None:
        key, now = request.quota.bucket, self.kernel.loop.time()
        bucket = self._buckets.get(key) or self._buckets.setdefault(key, _Bucket(now))
        turn = self._turns.get(request.holder)
        again = turn is not None
        if turn is None:
            turn = self._turns[request.holder] = _Turn(request, bucket.successes)
            bucket.turns += 1
        turn.reply, turn.asked_at = self.defer(), now
        if request.has_fallback and bucket.down_until is not None:
            if now < bucket.down_until:
                turn.reply.resolve("down")
                return
            bucket.down_until = now + DOWN_SECONDS  # This request is the probe.
        if request.prefixes and not again:
            bucket.requeue(bucket.prefixes.arrive(request.prefixes, now, gather=not request.caches))
        bucket.queue[turn] = None
        if again:
            bucket.queue.move_to_end(turn, last=False)
        self._admit(key, now)

    def _retry_after(self, failure: RequestFailed) -> float | None:
        """Decide whether a failed request is retried: the seconds to wait first, or None."""
        turn, now = self._turns[failure.holder], self.kernel.loop.time()
        quota = turn.request.quota
        bucket = self._buckets[quota.bucket]
        turn.has_permit = False
        bucket.running -= 1
        bucket.settle(turn, now, answered=False)
        for meter in self._meters if failure.throttled else ():
            tell(meter, Throttled(quota.bucket))
        others_succeed, turn.successes_seen = bucket.successes > turn.successes_seen, bucket.successes
        # A 429 uses up no retry while other requests succeed: the provider is only making this one wait.
        if not (failure.throttled and others_succeed and turn.failures):
            turn.failures += 1
        seconds = failure.retry_after
        if seconds is None:
            seconds = _backoff(turn.failures, failure.throttled) * (1 - self.kernel.random.random() / 4)
        can_wait = seconds <= MAX_RETRY_AFTER_SECONDS and not failure.unavailable
        spent = not can_wait or turn.failures > quota.max_retries
        if failure.throttled and can_wait:
            # Without Retry-After, only a short backoff holds back the whole bucket, or the backoffs would add up.
            guess = min(seconds, _backoff(turn.failures, throttled=False))
            bucket.throttle(now, guess if failure.retry_after is None else seconds)
        bucket.failures_in_a_row += not failure.throttled
        outage = bucket.failures_in_a_row >= max(FAILURES_OF_AN_OUTAGE, quota.max_retries + 1)
        if outage or not can_wait or (spent and not others_succeed) or bucket.down_until is not None:
            bucket.go_down(now)
            spent |= turn.request.has_fallback
        self._admit(quota.bucket, now)
        return None if spent else seconds

    def _release(self, release: ReleasePermit) -> None:
        turn = self._turns.pop(release.holder)
        quota = turn.request.quota
        bucket = self._buckets[quota.bucket]
        bucket.turns -= 1
        bucket.running -= turn.has_permit
        bucket.used_at = self.kernel.loop.time()
        bucket.settle(turn, bucket.used_at, answered=release.tokens is not None)
        bucket.queue.pop(turn, None)
        if release.tokens is not None:
            bucket.succeed()
            if quota.tpm and release.tokens:
                bucket.next_tokens += (release.tokens - turn.request.tokens) * 60 / quota.tpm
        self._admit(quota.bucket, bucket.used_at)

    def _admit(self, key: int, now: float) -> None:
        bucket = self._buckets[key]
        if bucket.timer:
            bucket.timer.cancel()
            bucket.timer = None
        while bucket.queue:
            turn = next(iter(bucket.queue))
            quota = turn.request.quota
            if bucket.running >= quota.max_concurrency or (bucket.window and bucket.running >= bucket.window):
                return
            if now < bucket.opens_at:
                bucket.timer = self.tell_later(bucket.opens_at - now, _Tick(key))
                return
            del bucket.queue[turn]
            if turn.request.prefixes and self._hold_for_cache(key, turn, now):
                continue
            # Requests are spread evenly, because providers enforce a minute's limit over shorter spans too.
            if quota.rpm:
                bucket.next_request = max(bucket.next_request, now - TIMER_SLACK_SECONDS) + 60 / quota.rpm
            if quota.tpm:
                bucket.next_tokens = max(bucket.next_tokens, now - TIMER_SLACK_SECONDS)
                bucket.next_tokens += turn.request.tokens * 60 / quota.tpm
            turn.has_permit = True
            bucket.running += 1
            for meter in self._meters:
                tell(meter, Permitted(key, now - turn.asked_at))
            turn.reply.resolve("go and cache" if turn.caching else "go")
        if not bucket.turns:
            forget_at = max(bucket.opens_at, bucket.prefixes.forgotten_at)
            if bucket.window or bucket.down_until is not None:
                forget_at = max(forget_at, bucket.used_at + BUCKET_MEMORY_SECONDS)
            if now < forget_at:
                bucket.timer = self.tell_later(forget_at - now, _Tick(key))
            else:
                self._buckets.pop(key).cancel_timers()

    def _hold_for_cache(self, key: int, turn: _Turn, now: float) -> bool:
        """Hold a request that should wait for a prefix's writer, or else decide whether it caches its prefixes."""
        bucket, prefixes = self._buckets[key], turn.request.prefixes
        if hold := bucket.prefixes.hold(turn, prefixes, now):
            if hold not in bucket.holds:
                bucket.holds[hold] = self.tell_later(hold[1] - now, _HoldExpired(key, *hold))
            return True
        turn.caching = turn.request.caches or bucket.prefixes.is_shared(prefixes)
        if turn.caching:
            bucket.prefixes.send(turn, prefixes, now)
        return False


def _backoff(failures: int, throttled: bool) -> float:
    doublings = min(failures - 1, 16)
    if throttled:
        return min(FIRST_THROTTLED_SECONDS * 4.0**doublings, MAX_THROTTLED_SECONDS)
    return min(FIRST_BACKOFF_SECONDS * 2.0**doublings, MAX_BACKOFF_SECONDS)
