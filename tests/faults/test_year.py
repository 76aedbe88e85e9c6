"""A short version of `python -m testbed.year`, and proof that its checks can fail."""

from pbtwist.stores.retention import Retention
from testbed.year.run import DAY, Plan, grown, live

PLAN = Plan(days=12, retention=3, senders=40, turns_a_day=3, measure_every=4)


def test_answers_stay_right_and_files_stay_few(tmp_path):
    samples, wrong = zip(*live(PLAN, tmp_path), strict=True)
    assert wrong == ([],) * 3
    assert list(tmp_path.glob("data/rows/*/*.block"))
    assert samples[-1].files < 1.3 * samples[0].files
    assert samples[-1].rows_mb < 1.3 * samples[0].rows_mb
    doubled = [*samples[:-1], samples[-1]._replace(files=2 * samples[0].files)]
    assert any(each.startswith("files has grown") for each in grown(doubled, PLAN))


def test_it_notices_rows_that_are_answered_for_too_long(tmp_path, monkeypatch):
    expired_until = Retention.expired_until
    monkeypatch.setattr(Retention, "expired_until", lambda own, table, now: expired_until(own, table, now - DAY / 3))
    ((_, wrong),) = live(Plan(days=2, retention=1, senders=40, turns_a_day=3, measure_every=2), tmp_path)
    assert any("INCREASE" in each for each in wrong)
    assert any("COUNT(value) of site.Event" in each for each in wrong)
