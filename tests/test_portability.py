"""Simulates other systems by removing Linux-only features from every process of a run."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.cli import ROOT, flags

WITHOUT_LINUX = """
import os, signal
from unittest.mock import patch

for name in "fork", "sched_getaffinity", "sched_setaffinity", "O_TMPFILE", "posix_fallocate":
    vars(os).pop(name, None)
vars(signal).pop("pthread_sigmask", None)
# `patch` raises if a name no longer exists, and then the process is missing from the log.
patch("tempfile._O_TMPFILE_WORKS", False).start()  # a .pth file may have imported it already
patch("surefoot.utils.oom._CAN_LIMIT", False).start()
patch("surefoot.utils.oom._HAS_GLIBC", False).start()
patch("surefoot.utils.oom._STATM", "/no/proc").start()
patch("surefoot.utils.resources._words", lambda path: []).start()
patch("surefoot.utils.files.swap_folders", lambda draft, final: False).start()
with open(os.environ["STRIPPED"], "a") as log:
    print(os.getpid(), file=log)
"""


@pytest.mark.slow
def test_a_run_needs_no_fork_no_proc_and_no_affinity(line, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "src", ROOT]))
    environment = os.environ | {"PYTHONPATH": paths, "STRIPPED": str(tmp_path / "stripped")}
    settings = flags({"train.steps": 30, "train.eval_every": 10, "memory.limit": "4GB"})
    command = [sys.executable, "-m", "surefoot", *line, *settings, "--workers", "2", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["steps"], summary["incidents"]) == (30, {})
    assert len((tmp_path / "stripped").read_text().split()) >= 3
