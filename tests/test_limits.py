import json
import subprocess
import sys

import pytest

oversized = pytest.importorskip("oversized")


def test_past_a_limit_there_is_a_clear_refusal_within_a_cap_on_memory(tmp_path):
    command = [sys.executable, oversized.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = dict(map(json.loads, done.stdout.splitlines()))
    for name, (_, expected) in oversized.CASES.items():
        assert expected in found[name], name
