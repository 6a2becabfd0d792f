from types import SimpleNamespace

import pytest

from helpers import write_jsonl
from surefoot import GaveUp, machine
from surefoot.events import event, incident
from surefoot.processes import HelperLost
from surefoot.report.diagnosis import diagnose
from surefoot.training.restarts import Restarts
from surefoot.training.settings import Settings


def codes(folder, *entries):
    write_jsonl(folder / "events.jsonl", entries)
    return [finding["code"] for finding in diagnose(folder)["findings"]]


def ending(error):
    return event("end", summary={"status": "failed", "error": str(error)})


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (HelperLost("Worker 0 was killed by SIGSEGV"), ["killed"]),
        (HelperLost("A worker ran out of memory", out_of_memory=True), ["out-of-memory"]),
    ],
)
def test_workers_that_keep_dying_are_put_down_to_memory_only_on_evidence(
    tmp_path, monkeypatch, loss, expected
):
    monkeypatch.setattr(machine, "oom_kills", lambda: 0)
    job = SimpleNamespace(settings=Settings(), train=SimpleNamespace(units=1, examples=1))
    restarts, said = Restarts(), []
    with pytest.raises(GaveUp) as raised:
        for _ in range(20):
            said.append(restarts.after(loss, job, 0, 0))
    assert codes(tmp_path, *said, ending(raised.value)) == expected


def test_advice_or_a_path_that_mentions_memory_is_no_evidence(tmp_path):
    loss = HelperLost("Worker 1 was killed by SIGKILL", killed=True)
    assert codes(tmp_path, incident("worker-lost", str(loss)), ending(loss)) == ["killed"]
    assert codes(tmp_path, ending("/data/translation-memory/a.tsv: Permission denied")) == []
