"""Finding where two line-aligned files are out of step."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from surefoot.data import options
from surefoot.data.formats import slips, text
from surefoot.data.rows import check_all
from surefoot.tasks.seq2seq.task import Seq2Seq


def corpus(lines, seed=0, noise=0.15):
    random = np.random.default_rng(seed)
    lengths = random.lognormal(4, 0.4, lines)
    others = 1.2 * lengths * random.lognormal(0, noise, lines)
    return [["x" * int(n + 1) for n in side] for side in (lengths, others)]


def slipped(sides, missing, added):
    source, target = sides
    return source, [
        *target[: missing - 1],
        *target[missing:added],
        "An added line",
        *target[added:],
    ]


def assert_found(sides, first, last):
    (found,) = slips.find(zip(*sides, strict=True))
    assert abs(found.first - first) <= 20 and abs(found.last - last) <= 20 and found.offset == -1


@pytest.mark.parametrize(("first", "last"), [(300, 500), (1, 2000), (40_000, 52_000)])
def test_a_stretch_is_found_to_within_twenty_lines(first, last):
    assert_found(slipped(corpus(last + first, first), first, last), first, last)


@pytest.mark.slow
def test_stretches_of_a_real_corpus_are_found_and_the_corpus_itself_has_none():
    folder = Path(os.getenv("SUREFOOT_TEST_DATA", "")) / "translation/multi30k"
    if not folder.is_dir():
        pytest.skip("needs SUREFOOT_TEST_DATA")
    files = (folder / f"train.{side}.gz" for side in ("en", "de"))
    sides = [gzip.decompress(file.read_bytes()).decode().splitlines() for file in files]
    assert not slips.find(zip(*sides, strict=True))
    for first, last in np.sort(np.random.default_rng(0).integers(1, 29_000, (10, 2))).tolist():
        assert_found(slipped(sides, first, last), first, last)


@pytest.mark.parametrize(
    "kind", ["in step", "sorted", "sorted by sum", "unrelated", "sections", "one length"]
)
def test_files_that_are_in_step_or_whose_lengths_say_nothing_have_none(kind):
    source, target = corpus(20_000, noise=0.3)
    if kind.startswith("sorted"):
        key = "".join if kind == "sorted by sum" else None
        source, target = zip(*sorted(zip(source, target, strict=True), key=key), strict=True)
    elif kind != "in step":
        target = ["abc"] * 20_000 if kind == "one length" else corpus(20_000, seed=1)[1]
    if kind == "sections":
        source, target = (
            [line * (1 + n // 300 % 3) for n, line in enumerate(side)] for side in (source, target)
        )
    assert not slips.find(zip(source, target, strict=True))


@pytest.fixture
def files(tmp_path):
    for side, lines in zip(("src", "tgt"), slipped(corpus(1000), 300, 600), strict=True):
        (tmp_path / f"a.{side}").write_text("\n".join(lines) + "\n")
    return tmp_path / "a.src", tmp_path / "a.tgt"


def rejected(reader, path):
    chunks = reader.split_file(path)
    return [one for c in chunks for one in check_all(reader.parse_chunk(c), reader.check).rejected]


def test_its_pairs_are_bad_rows_unless_the_run_began_with_them(files):
    reader = Seq2Seq().build_data_format()
    bad = rejected(reader, files[0])
    assert {one.code for one in bad} == {"misaligned"} and abs(len(bad) - 300) < 20
    assert "out of step with a.tgt, whose counterparts are 1 line earlier" in bad[0].message
    with options.applied(options.ReadOptions(legacy=True)):
        assert not rejected(reader, files[0])


def test_a_test_set_is_refused_and_unequal_files_name_the_line(files):
    reader = Seq2Seq().build_data_format()
    with pytest.raises(text.UnreadableFile, match=r"a.src:(29|30)\d: From about line"):
        rejected(reader.for_scoring(), files[0])
    files[1].write_text(files[1].read_text().replace("An added line\n", ""))
    with pytest.raises(text.UnreadableFile, match=r"has 999. From about line (29|30)\d"):
        rejected(reader, files[0])
