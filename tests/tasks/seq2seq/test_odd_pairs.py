import pyarrow as pa
import pytest

from surefoot.tasks.seq2seq import odd_pairs


@pytest.mark.parametrize(("copies", "reported"), [(3, 3), (50, 0), (100, 100)])
def test_copies_are_reported_unless_the_task_has_many(copies, reported):
    source = [list(range(9))] * 100
    rows = pa.table({"source": source, "target": source[:copies] + [[7] * 9] * (100 - copies)})
    assert [one.code for one in odd_pairs.finder(rows, 0)(rows)] == ["identical-sides"] * reported
