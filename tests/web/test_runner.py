"""How long the answers to asynchronous queries last."""

import io

import pytest
from twisted.internet.defer import Deferred, succeed
from twisted.internet.task import Clock

from pbtwist.query.errors import Gone
from pbtwist.web.runner import Answer, KeptAnswers


def answer(size):
    file = io.BytesIO()
    file.write(b"x" * size)
    return Answer(file, [])


def test_an_answer_lasts_five_minutes_from_its_end():
    kept = KeptAnswers(clock := Clock(), room=100)
    name = kept.add(result := Deferred())
    clock.advance(1000)
    assert kept.answer(name) is None
    result.callback(file := answer(1))
    clock.advance(299)
    assert kept.answer(name) is file
    clock.advance(1)
    with pytest.raises(Gone):
        kept.answer(name)


def test_the_oldest_answers_make_room():
    kept = KeptAnswers(Clock(), room=100)
    oldest, *others = (kept.add(succeed(answer(40))) for _ in range(3))
    assert all(kept.answer(name) for name in others)
    with pytest.raises(Gone):
        kept.answer(oldest)
