import os
import subprocess
import sys

import pytest

from surefoot.utils import resources


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 32)

    def lay(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return lay


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 32),
        ({"membership": "0::/\n", "cpu.max": "max 100000\n"}, 32),
        ({"membership": "0::/\n", "cpu.max": "350000 100000\n"}, 3),
        ({"membership": "0::/\n", "cpu.max": "50000 100000\n"}, 1),
        ({"membership": "0::/a/b\n", "a/cpu.max": "200000 100000", "a/b/cpu.max": "max 1"}, 2),
        (
            {
                "membership": "3:cpu,cpuacct:/docker/abc\n",
                "cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            4,
        ),
    ],
)
def test_cores_stay_within_the_quota(container, files, cores):
    container(files)
    assert resources.cores() == cores


def test_a_memory_limit_caps_the_processes(container):
    container({"membership": "0::/\n", "memory.max": "1000000000\n"})
    assert (resources.memory(), resources.max_processes()) == (10**9, 2)


@pytest.mark.skipif(os.name == "nt", reason="names there are not bytes")
def test_a_control_group_may_have_any_name(container, tmp_path):
    container({"cpu.max": "200000 100000"})
    (tmp_path / "membership").write_bytes(b"0::/caf\xe9\n")
    assert resources.cores() == 2


def test_pyarrow_leaves_pandas_unloaded_until_it_is_asked_for():
    code = (
        "import sys, pyarrow; from surefoot.utils.resources import keep_pandas_unloaded as keep; "
        "keep(); rows = pyarrow.table({'a': [1]}); assert 'pandas' not in sys.modules; "
        "assert rows.to_pandas()['a'][0] == 1"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
