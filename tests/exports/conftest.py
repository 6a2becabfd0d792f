import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ABSENT = ("torch", "surefoot", "__editable__", "transformers", "pyarrow", "numba", "safetensors")
PRELUDE = """
import importlib.util, json, sys
assert not any(map(importlib.util.find_spec, ["torch", "surefoot"]))
folder, given = sys.argv[1], json.load(sys.stdin)
"""


@pytest.fixture(scope="session")
def consume(tmp_path_factory):
    """Runs code where torch and Surefoot do not exist, and an export's wheel is installed.

    The code has `folder` and `given`, and sets `result`. `also` brings back an absent library.
    """
    installed = list(Path(sysconfig.get_path("purelib")).iterdir())

    def run(code, folder, given, also=()):
        site = tmp_path_factory.mktemp("site")
        for path in installed:
            if path.name.startswith(also) or not path.name.startswith(ABSENT):
                (site / path.name).symlink_to(path)
        paths = os.pathsep.join(map(str, [site, *folder.glob("*.whl")]))
        script = f"{PRELUDE}{code}\nprint(json.dumps(result))"
        done = subprocess.run(
            [sys.executable, "-S", "-W", "error::RuntimeWarning", "-c", script, folder],
            input=json.dumps(given),
            capture_output=True,
            text=True,
            cwd=site,
            env=os.environ | {"PYTHONPATH": paths},
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
