import email.utils
import errno
import itertools
import logging
import time

import pytest

import tfrfs
from tfrfs.storage import retry
from tfrfs.storage.retry import ExpiredError, TransientError, UnreachableError, may_have_acted, retrying, status_error


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(retry, "sleep", asked.append)
    monkeypatch.delenv("TFRFS_RETRY_SECONDS", raising=False)
    yield asked
    tfrfs.set_retry_policy(None)


def busy(retry_after=None):
    return TransientError(errno.EIO, "busy", "s3://bkt/a", retry_after)


def failing(errors):
    """A request that raises each of `errors`, and then succeeds."""
    errors = iter(errors)

    def request():
        if error := next(errors, None):
            raise error
        return "done"

    return request


def give_up(make=busy):
    with pytest.raises(OSError) as caught:
        retrying(failing(iter(make, None)))
    return caught.value


def test_it_is_patient_for_a_minute(waits):
    error = give_up()
    assert type(error) is TransientError and error.__notes__ == [f"Gave up after {len(waits) + 1} tries."]
    assert 59 < sum(waits) <= 60


def test_waits_double_up_to_a_limit_and_are_jittered(waits):
    runs = []
    for _ in range(20):
        assert retrying(failing([busy()] * 10)) == "done"
        runs.append(waits[-10:])
    for number, seconds in enumerate(zip(*runs, strict=True)):
        ceiling = min(10, 0.1 * 2**number)
        assert ceiling / 2 <= min(seconds) and max(seconds) <= ceiling and len(set(seconds)) == 20


def test_the_time_that_tries_take_counts(waits, monkeypatch):
    monkeypatch.setattr(retry.time, "monotonic", itertools.count(step=25).__next__)
    give_up()
    assert len(waits) == 3


def test_retry_after_as_seconds_and_as_a_date(waits):
    date = email.utils.formatdate(time.time() + 20, usegmt=True)
    assert retrying(failing([busy("7"), busy(date)])) == "done"
    assert waits[0] == 7 and 18 < waits[1] <= 20


@pytest.mark.parametrize("header", ["", "soon", "-5", "Wed, 21 Oct 2015 07:28:00 GMT", "1 Jan 99999 00:00:00 GMT"])
def test_a_retry_after_that_is_past_or_malformed_is_ignored(waits, header):
    assert retrying(failing([busy(header)])) == "done"
    assert 0.05 <= waits[0] <= 0.1


def test_a_retry_after_beyond_our_patience_is_not_waited_for(waits):
    give_up(lambda: busy("3600"))
    assert waits == []


@pytest.mark.parametrize("kind", [UnreachableError, ExpiredError])
def test_a_wrong_address_or_dead_credentials_get_three_tries(waits, kind):
    assert type(give_up(lambda: kind(errno.EIO, "no", "url"))) is kind
    assert len(waits) == 2


def test_a_token_may_expire_late_in_an_outage():
    assert retrying(failing([busy()] * 5 + [ExpiredError(errno.EACCES, "expired", "url")])) == "done"


@pytest.mark.parametrize(
    ("status", "kind"), [(400, OSError), (401, PermissionError), (403, PermissionError), (404, FileNotFoundError)]
)
def test_a_refusal_is_not_retried(waits, status, kind):
    error = give_up(lambda: status_error(status, "no", "s3://bkt/a"))
    assert (type(error), error.filename, waits, may_have_acted(error)) == (kind, "s3://bkt/a", [], False)


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, 522])
def test_statuses_that_may_pass(waits, status):
    assert retrying(failing([status_error(status, "", "url", "3")])) == "done" and waits == [3]


def test_a_refusal_after_a_failed_try_may_be_of_our_own_work():
    with pytest.raises(PermissionError) as caught:
        retrying(failing([busy(), PermissionError()]))
    assert may_have_acted(caught.value) and may_have_acted(give_up())
    assert not may_have_acted(give_up(UnreachableError))


def test_each_wait_is_logged(caplog):
    retrying(failing([busy("2"), busy("3")]))
    assert [(record.name, record.levelno) for record in caplog.records] == [("tfrfs.retry", logging.WARNING)] * 2
    assert all(part in caplog.messages[1] for part in ("try 2", "3.00 s", "busy", "s3://bkt/a"))


@pytest.mark.parametrize("seconds", [0, 5, 600])
def test_the_environment_sets_the_patience(waits, monkeypatch, seconds):
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", str(seconds))
    give_up()
    assert sum(waits) == pytest.approx(seconds, abs=0.5) and bool(waits) == bool(seconds)


@pytest.mark.parametrize("value", ["soon", "-1", "inf", "nan"])
def test_a_bad_value_in_the_environment_is_named(monkeypatch, value):
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", value)
    with pytest.raises(ValueError, match=f"TFRFS_RETRY_SECONDS.*{value}"):
        retrying(failing([busy()]))


def test_a_policy_that_is_set_outranks_the_environment_until_it_is_unset(waits, monkeypatch):
    monkeypatch.setenv("TFRFS_RETRY_SECONDS", "0")
    tfrfs.set_retry_policy(tfrfs.RetryPolicy(patience=9, first_wait=2, longest_wait=2))
    give_up()
    assert sum(waits) == pytest.approx(9, abs=0.5) and all(1 <= seconds <= 2 for seconds in waits[:4])
    waits.clear()
    tfrfs.set_retry_policy(None)
    give_up()
    assert waits == []


def test_bad_policies_are_refused():
    with pytest.raises(TypeError, match="RetryPolicy"):
        tfrfs.set_retry_policy(30)
    for fields in ({"patience": -1}, {"first_wait": 0}, {"first_wait": 5, "longest_wait": 1}):
        with pytest.raises(ValueError, match="patience"):
            tfrfs.RetryPolicy(**fields)
