"""What the status is told of slow work, and of a connector that waits."""

from types import SimpleNamespace

import pytest

from tests.databases import eventually
from wakeline.actors.host import monitors, waits
from wakeline.actors.host.waits import WorkUnderWay
from wakeline.actors.protocol.enumerator import Assign
from wakeline.actors.state import status
from wakeline.connectors.core.errors import TransientError
from wakeline.sdk import wait_until
from wakeline.testing.samples import T

HELD = TransientError("The file is open in process 7", "Close it.")


def said(under_way):
    return [(wait.what, wait.hint) for wait in under_way.overdue()]


def test_only_work_that_takes_long_is_named(monkeypatch):
    under_way = WorkUnderWay()
    with under_way.doing("the sink", "Look there."):
        monkeypatch.setattr(status, "WAITING_SECONDS", 1000)
        assert said(under_way) == []
        monkeypatch.setattr(status, "WAITING_SECONDS", -1)
        assert said(under_way) == [("the sink", "Look there.")]
    assert said(under_way) == []


@pytest.mark.parametrize(("seconds", "trouble"), [(30, None), (90, status.Trouble("held up", "wait"))])
def test_a_split_that_takes_over_a_minute_holds_the_pipeline_up(monkeypatch, seconds, trouble):
    under_way, now = WorkUnderWay(), [0.0]
    monkeypatch.setattr(waits, "time", SimpleNamespace(time=lambda: now[0]))
    with under_way.doing(Assign(((SimpleNamespace(table=T), None),))):
        now[0] = seconds
        [wait] = under_way.overdue()
    assert wait.what == "a split of public.t to be copied"
    assert status.Status("shop", "running", waiting=(wait,)).trouble == trouble


def test_a_connectors_reason_shows_at_once_and_for_as_long_as_it_waits(monkeypatch):
    monkeypatch.setattr(status, "WAITING_SECONDS", 1000)
    under_way, seen = WorkUnderWay(), []

    def attempt():
        seen.append(said(under_way))
        return HELD if len(seen) < 3 else None

    with under_way.doing("the sink", "Look there.", is_wanted=lambda: True):
        wait_until(attempt, quiet_seconds=0, most_seconds=0)
        assert said(under_way) == []
    assert seen == [[], [("the sink", str(HELD))], [("the sink", str(HELD))]]


@pytest.mark.parametrize(("is_wanted", "most_seconds"), [(None, 0), (lambda: False, 1000)])
def test_a_connectors_wait_ends_at_its_limit_or_with_the_work(is_wanted, most_seconds):
    with WorkUnderWay().doing("the sink", is_wanted=is_wanted), pytest.raises(TransientError, match="process 7"):
        wait_until(lambda: HELD, 0, most_seconds)


def test_an_audit_that_had_to_wait_does_not_put_off_the_next(monkeypatch):
    monkeypatch.setattr(monitors, "_AUDIT_SECONDS", 0)
    now, audits, under_way = [0.0], [], WorkUnderWay()
    monkeypatch.setattr(monitors, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def attempt():
        audits[-1] += said(under_way)
        now[0] = 3600.0
        return None if audits[0] else HELD

    def audit(self, reads_progress):
        audits.append([])
        wait_until(attempt, 0, 0)
        if len(audits) == 2:
            self.end()

    monkeypatch.setattr(monitors.SinkAuditor, "_audit", audit)
    monitors.SinkAuditor(None, None, None, None, under_way)
    eventually(lambda: len(audits) == 2, "a second audit")
    assert audits[0] == [("the audit of the sink", str(HELD))]
