"""A sample corpus and config, made without a download."""

import json
from pathlib import Path

from surefoot.errors import InputError, did_you_mean
from surefoot.files import replacing
from surefoot.tasks.tagging.addresses import addresses, as_record

_CONFIG = """\
# Written by `surefoot demo --task {task} --rows {rows}`. Paths are relative to this file.
task: {task}
out: run
data:
  train: train.jsonl
  dev: dev.jsonl
"""


def write_demo(folder: Path, task: str, rows: int) -> Path:
    """Returns the config. Files that are there stay, so that the same command resumes."""
    if task != "tagging":
        raise InputError(f"There is no demo of {task!r}. {did_you_mean(task, ['tagging'])}")
    config, text = folder / "config.yaml", _CONFIG.format(task=task, rows=rows)
    files = {
        "train.jsonl": (json.dumps(as_record(one)) for one in addresses(rows, "train")),
        "dev.jsonl": (json.dumps(as_record(one)) for one in addresses(rows // 10, "dev")),
        "new.txt": (as_record(one)["text"] for one in addresses(3, "dev", seed=1)),
    }
    ours = config.exists() and config.read_bytes().startswith(text.partition("\n")[0].encode())
    taken = [name for name in (config.name, *files) if (folder / name).exists()]
    if folder.is_file() or (taken and not ours):
        raise InputError(f"{folder} already holds other files, or another demo. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in {config.name: text.splitlines(), **files}.items():
        if name not in taken:
            with replacing(folder / name) as file:
                file.writelines(line + "\n" for line in lines)
    return config
