"""The one retry policy of all stores. A store makes a single try, and says by its error whether another may help."""

import email.utils
import errno
import logging
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_QUICK_TRIES = 3
_RETRIED = "An earlier try of this request had failed."
_log = logging.getLogger("tfrfs.retry")
_log.addHandler(logging.NullHandler())
_jitter = random.SystemRandom()  # Forked workers would share a seeded generator, and retry in step.


@dataclass(frozen=True)
class RetryPolicy:
    """A request that may yet succeed is tried again until `patience` seconds have passed since it first failed.

    Waits double from `first_wait` to `longest_wait`, are cut at random by up to half, and are never shorter than the
    server's `Retry-After`.
    """

    patience: float = 60
    first_wait: float = 0.1
    longest_wait: float = 10

    def __post_init__(self) -> None:
        if not (0 <= self.patience < math.inf and 0 < self.first_wait <= self.longest_wait):
            raise ValueError(f"patience must be finite and not negative, and the waits positive and in order: {self}")


_policy: RetryPolicy | None = None


def set_retry_policy(policy: RetryPolicy | None) -> None:
    """Set the policy of this process. None restores the default, whose patience `TFRFS_RETRY_SECONDS` can set."""
    global _policy
    if not isinstance(policy, RetryPolicy | None):
        raise TypeError(f"expected a tfrfs.RetryPolicy, not {type(policy).__name__}")
    _policy = policy


class TransientError(ConnectionError):
    """A failure that may pass. `retry_after` is the reply's header of that name, if it had one."""

    def __init__(self, number: int, reason: str, url: str, retry_after: str | None = None) -> None:
        super().__init__(number, reason, url)
        self.retry_after = retry_after


class UnreachableError(ConnectionError):
    """No connection could be made to a server that has never answered. That is most likely a wrong address."""


class ExpiredError(ConnectionError):
    """The credentials were refused, and the next try gets new ones. If those are refused too, waiting will not help.

    It is no PermissionError, which callers may take to mean that a file is missing or hidden by a policy.
    """


class Backoff:
    """The waits of one request."""

    def __init__(self) -> None:
        self._policy = _policy or _default_policy()
        self._tries = self._quick_tries = 0
        self._spent = 0.0
        self._resumed: float | None = None

    def wait(self, error: OSError) -> None:
        """Sleep until the next try, or raise `error` if there is to be none."""
        policy = self._policy
        self._tries += 1
        self._quick_tries += isinstance(error, UnreachableError | ExpiredError)
        self._spent += 0 if self._resumed is None else time.monotonic() - self._resumed
        left = policy.patience - self._spent
        asked = _seconds(getattr(error, "retry_after", None))
        if left <= asked or self._quick_tries >= _QUICK_TRIES:
            error.add_note(f"Gave up after {self._tries} {'try' if self._tries == 1 else 'tries'}.")
            raise error
        ceiling = min(policy.longest_wait, policy.first_wait * 2 ** min(self._tries - 1, 64))
        seconds = min(left, max(asked, ceiling * _jitter.uniform(0.5, 1)))
        _log.warning("try %d failed, and the next is in %.2f s: %r", self._tries, seconds, str(error))
        sleep(seconds)
        self._spent, self._resumed = self._spent + seconds, time.monotonic()


def retrying(fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `fn`, and again under the policy while it raises ConnectionError or TimeoutError. Never nest these."""
    backoff = None
    while True:
        try:
            return fn(*args, **kwargs)
        except (ConnectionError, TimeoutError) as error:
            backoff = backoff or Backoff()
            backoff.wait(error)
        except Exception as error:
            if backoff:
                error.add_note(_RETRIED)
            raise


def may_have_acted(error: BaseException) -> bool:
    """Whether the server may have carried out a request for which `retrying` raised `error`."""
    was_retried = _RETRIED in getattr(error, "__notes__", ())
    return was_retried or (isinstance(error, ConnectionError | TimeoutError) and type(error) is not UnreachableError)


def sleep(seconds: float) -> None:
    """Every wait for a store or for another writer comes through here, so that tests can make it instant."""
    time.sleep(seconds)


def status_error(status: int, detail: str, url: str, retry_after: str | None = None) -> OSError:
    """The built-in error for an HTTP status."""
    if status in (408, 429, 500, 502, 503, 504) or 520 <= status <= 524:  # The last five are Cloudflare's.
        return TransientError(errno.EIO, f"HTTP {status} {detail}", url, retry_after)
    number = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}.get(status, errno.EIO)
    return OSError(number, f"HTTP {status} {detail}", url)  # It picks a subclass by the number.


def _default_policy() -> RetryPolicy:
    seconds = os.environ.get("TFRFS_RETRY_SECONDS")
    try:
        return RetryPolicy(float(seconds)) if seconds else RetryPolicy()
    except ValueError:
        raise ValueError(f"TFRFS_RETRY_SECONDS must be a number of seconds, not {seconds!r}") from None


def _seconds(retry_after: str | None) -> float:
    """The header holds a number of seconds or a date."""
    if not retry_after or retry_after.strip().isdecimal():
        return float(retry_after or 0)
    try:
        date = email.utils.parsedate_tz(retry_after)
        return max(0, email.utils.mktime_tz(date) - time.time()) if date else 0
    except (ValueError, OverflowError):
        return 0
