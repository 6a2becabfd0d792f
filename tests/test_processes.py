import os
import time

import pytest

from surefoot.errors import GaveUp
from surefoot.processes import Crew, HelperFailed


def test_results_come_in_order_and_input_is_taken_lazily():
    taken = []

    def items():
        for n in range(40):
            taken.append(n)
            yield -n

    with Crew(2) as crew:
        for place, result in enumerate(crew.map(abs, items())):
            assert result == place
            assert len(taken) <= place + 5
    assert len(taken) == 40


def test_printing_does_not_reach_the_pipe():
    with Crew(1) as crew:
        assert list(crew.map(print, ["noise", "more"])) == [None, None]


def test_a_bug_comes_back_with_its_traceback():
    with Crew(1) as crew, pytest.raises(HelperFailed, match=r"(?s)Traceback.*ValueError"):
        list(crew.map(time.sleep, [-1]))


def test_a_death_is_named():
    with Crew(1) as crew, pytest.raises(GaveUp, match="Worker 0 ended with status 7"):
        list(crew.map(os._exit, [7]))


def test_threads_are_limited():
    with Crew(1, threads=3) as crew:
        assert list(crew.map(os.getenv, ["OMP_NUM_THREADS"])) == ["3"]
