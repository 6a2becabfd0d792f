import bz2
import gzip
import lzma
import os

import pytest

from helpers import read, tagged
from surefoot.data import stream
from surefoot.data.sources import expand
from surefoot.errors import InputError

JSONL = (
    '{"tokens": ["Malmö", "a\u2028b"], "tags": ["B-LOC", "O"]}\n{"tokens": ["x"], "tags": ["O"]}\n'
)
CONLL = "Malmö\tB-LOC\na\u2028b\tO\n\nx\tO\n"


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("a.conll", CONLL)])
def test_another_encoding_is_named_not_misread(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.replace("\u2028", "").encode("cp1252"))
    rows, (rejected,) = read(tmp_path / name)
    assert (len(rows), rejected.line, rejected.code) == (1, 1, "encoding")
    assert "0xf6" in rejected.message


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("a.conll", CONLL + "\n")])
def test_another_encoding_deep_in_a_file_costs_only_its_rows(tmp_path, name, content, encoding):
    content = content.replace("\u2028", "")
    clean = content.encode() + b" " * 1023 + b"\n"
    (tmp_path / name).write_bytes(clean * 1100 + content.encode(encoding))
    rows, rejected = read(tmp_path / name)
    assert tagged(rows[:2200]) == tagged(rows[:2]) * 1100
    assert tagged(rows[2200:]) == ([(["x"], ["O"])] if encoding == "cp1252" else [])
    assert rejected[0].line == clean.count(b"\n") * 1100 + 1
    assert {row.code for row in rejected} == {"encoding"}


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl.gz", gzip.compress(JSONL.encode() * 50, mtime=0)[:-20], "cut short"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "byte-order mark"),
        ("a.json", b'{\n "tokens": []\n}', "not JSON Lines"),
        ("a.jsonl", lzma.compress(JSONL.encode()), "xz data"),
        ("a.jsonl", bz2.compress(JSONL.encode()), "bzip2 data"),
        ("a.jsonl", gzip.compress(gzip.compress(JSONL.encode())), "inside gzip"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", b"PAR1 nothing", "Parquet"),
        ("a.spacy", b"nothing", "DocBin"),
        ("a.txt", b"only\nwords\n", "No tags found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}:1: .*{said}"):
        read(tmp_path / name)


def test_a_stray_carriage_return_adds_no_input(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a\rb\r\n\nc")
    found = [one for some in stream.read_inputs(tmp_path / "a.txt") for one in some]
    assert found == [(1, "a\rb"), (2, ""), (3, "c")]


def test_a_line_from_a_pipe_comes_without_waiting_for_the_next(monkeypatch):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # so a read too many ends the input, and does not hang
    with open(reading) as source, open(writing, "wb", buffering=0) as sink:
        monkeypatch.setattr("sys.stdin", source)
        inputs = stream.read_inputs(stream.STDIN)
        for number in 1, 2, 3:
            sink.write(b"a\r\n")
            assert next(inputs) == [(number, "a")]


def test_a_glob_works_below_a_folder_whose_name_looks_like_one(tmp_path):
    (folder := tmp_path / "data [old] e\u0301").mkdir()
    (folder / "\xf6.jsonl").touch()
    for pattern in "*.jsonl", "o\u0308*", "o\u0308.jsonl", "**/*.jsonl":
        (found,) = expand([f"{tmp_path}/data [old] \xe9/{pattern}"], ())
        assert found.samefile(folder / "\xf6.jsonl")


def test_files_folders_and_globs_give_each_file_once(tmp_path):
    names = ["b.jsonl", "sub/a [é].JSONL.gz", "README.jsonl", ".hidden.jsonl", "notes.md"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    patterns = [str(tmp_path / names[1]), str(tmp_path), f"{tmp_path}/b*"]
    assert expand(patterns, (".jsonl",)) == [tmp_path / names[1], tmp_path / names[0]]
    with pytest.raises(InputError, match="no such file"):
        expand([f"{tmp_path}/*.none"], (".jsonl",))
    with pytest.raises(InputError, match=r"no file that ends in \.spacy"):
        expand([str(tmp_path)], (".spacy",))
