"""Other systems' refusals are mimicked here."""

import errno
import os

import pytest

from surefoot import files


def test_a_folder_that_cannot_be_synced_stops_no_write_but_a_file_does(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    (tmp_path / "a").touch()
    monkeypatch.setattr(os, "fsync", refuse)
    files.sync(tmp_path)
    with pytest.raises(OSError, match="Invalid"):
        files.sync(tmp_path / "a")


def test_on_windows_a_rename_outlasts_a_reader_and_takes_an_empty_folders_place(
    tmp_path, monkeypatch
):
    replace, readers = os.replace, [1, 2]

    def as_windows(old, new):
        if os.path.isdir(new) or (readers and readers.pop()):
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(old, new)

    monkeypatch.setattr(os, "replace", as_windows)
    monkeypatch.setattr(files, "_WINDOWS", True)
    (tmp_path / "out").mkdir()
    with files.creating(tmp_path / "out") as draft:
        draft.mkdir()
        (draft / "a").touch()
    assert os.listdir(tmp_path / "out") == ["a"]


def test_only_names_below_a_folder_are_inside_it():
    assert all(map(files.is_inside, ["a", "a/b.json", ".a", "a..b", "é\xa0b"]))
    for name in "", ".", "..", "a/../..", "/a", "\\a", "C:a", "C:/a", r"a\..\..", ".. /a", "\0", 1:
        assert not files.is_inside(name), name
