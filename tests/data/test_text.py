import codecs
import gzip

import pytest

from helpers import read, tagged
from surefoot.data import text
from surefoot.data.sources import expand
from surefoot.errors import InputError

JSONL = (
    '{"tokens": ["Malmö", "a\u2028b"], "tags": ["B-LOC", "O"]}\n{"tokens": ["x"], "tags": ["O"]}\n'
)
CONLL = "Malmö\tB-LOC\na\u2028b\tO\n\nx\tO\n"
WAYS = {
    "plain": lambda t: t.encode(),
    "bom": lambda t: codecs.BOM_UTF8 + t.encode(),
    "utf-16": lambda t: t.encode("utf-16"),
    "crlf": lambda t: t.replace("\n", "\r\n").encode(),
    "cr": lambda t: t.replace("\n", "\r").encode(),
    "no final newline": lambda t: t[:-1].encode(),
    "blank lines": lambda t: f"\n \n{t}\t\n\n".encode(),
    "gzip": lambda t: gzip.compress(t.encode()),
    "gzipped utf-16": lambda t: gzip.compress(t.encode("utf-16")),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", JSONL), ("a.conll", CONLL), ("a", JSONL)]
)
def test_however_a_file_is_saved_it_reads_the_same(tmp_path, name, content, way):
    (tmp_path / name).write_bytes(WAYS[way](content))
    rows, rejected = read(tmp_path / name)
    assert not rejected
    assert tagged(rows) == [(["Malmö", "a\u2028b"], ["B-LOC", "O"]), (["x"], ["O"])]


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("a.conll", CONLL)])
def test_another_encoding_is_named_not_misread(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.replace("\u2028", "").encode("cp1252"))
    rows, (rejected,) = read(tmp_path / name)
    assert (len(rows), rejected.line, rejected.code) == (1, 1, "encoding")
    assert "0xf6" in rejected.message


@pytest.mark.parametrize("size", [1, 2, 3, 7, 11, 64])
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("a.conll", CONLL + "\n")])
def test_chunks_change_neither_rows_nor_lines(tmp_path, monkeypatch, size, name, content):
    (tmp_path / name).write_text(content * 20)
    whole = read(tmp_path / name)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", size)
    assert read(tmp_path / name) == whole


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl.gz", gzip.compress(JSONL.encode() * 50, mtime=0)[:-20], "cut short"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "byte-order mark"),
        ("a.json", b'[\n {"tokens": []}\n]', "not JSON Lines"),
        ("a.parquet", b"PAR1 nothing", "Parquet"),
        ("a.spacy", b"nothing", "DocBin"),
        ("a.txt", b"only\nwords\n", "No tags found"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}:1: .*{said}"):
        read(tmp_path / name)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 10)
    monkeypatch.setattr(text, "MAX_RECORD_CHARACTERS", 100)
    (tmp_path / "a.jsonl").write_text("{}\n" + "x" * 500)
    with pytest.raises(InputError, match=r"a\.jsonl:2: .*over 100"):
        read(tmp_path / "a.jsonl")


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
