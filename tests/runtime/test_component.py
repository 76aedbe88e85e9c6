"""The life of a component, on a Clock."""

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.runtime.component import GRACE, Component, Context, Severity


class Noting(Component):
    def __init__(self, context, title, notes, *parts, stopping=None):
        super().__init__(context, *parts)
        self.title, self._notes, self._stopping = title, notes, stopping

    def start(self):
        self._notes.append(f"start {self.title}")

    async def stop(self):
        if self._stopping:
            await self._stopping()

    async def close(self):
        self._notes.append(f"close {self.title}")


def context():
    (clock := Clock()).advance(1)
    return Context(clock, Config())


def test_parts_stop_in_reverse_even_if_one_hangs_and_one_fails():
    own, notes = context(), []
    hanging, failing = Noting(own, "a", notes, stopping=Deferred), Noting(own, "b", notes, stopping=lambda: 1 / 0)
    root = Noting(own, "root", notes, Noting(own, "first", notes), hanging, failing)
    root.startService()
    stopped = root.stopService()
    own.reactor.advance(own.config.journal.drain + GRACE - 0.1)
    assert not stopped.called
    own.reactor.advance(0.1)
    assert stopped.called
    order = ["first", "a", "b", "root"]
    assert notes == [f"start {title}" for title in order] + [f"close {title}" for title in reversed(order)]


def test_a_dead_task_makes_its_component_not_alive():
    own = context()
    root = Noting(own, "root", [], part := Noting(own, "the part", []))
    root.startService()

    async def task():
        await part.sleep(1)
        raise MemoryError

    part.run(task())
    assert list(root.problems()) == []
    own.reactor.advance(1)
    assert list(root.problems()) == [("a task of the part has died of MemoryError()", Severity.NOT_ALIVE)]


def test_repeated_work_outlives_its_errors_and_ends_with_a_stop():
    own, calls = context(), []
    (component := Noting(own, "it", [])).startService()
    component.every(1, lambda: calls.append(None) or 1 / 0)
    own.reactor.pump([1] * 3)
    component.stopService()
    assert (len(calls), list(component.problems()), own.reactor.getDelayedCalls()) == (3, [], [])
