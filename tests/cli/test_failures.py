import json
import sys

import pytest
import torch

from surefoot import cli


@pytest.mark.parametrize(
    "work", [lambda: bytearray(1 << 60), lambda: torch.empty(1 << 58)], ids=["python", "torch"]
)
def test_a_command_that_runs_out_of_memory_gives_up_and_is_no_bug(monkeypatch, capsys, work):
    monkeypatch.setattr(cli, "app", lambda **_: work())
    monkeypatch.setattr(sys, "argv", ["surefoot", "export", "--json"])
    with pytest.raises(SystemExit, match="3"):
        cli.main()
    assert "Memory ran out" in json.loads(capsys.readouterr().out)["error"]
