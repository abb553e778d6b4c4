"""Only the live data files of a Delta table are read, and unsupported table formats raise an error."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from streamer.errors import StreamerError
from streamer.formats.files.opening import find_files


@pytest.fixture
def commit_and_list(tmp_path):
    """A function that commits to a Delta table, and returns the stems of the files found by directory and by glob."""
    (tmp_path / "_delta_log").mkdir()
    for name in ("a", "b", "c d", "uncommitted"):
        (tmp_path / f"{name}.parquet").touch()

    def commit_and_list(version, *actions):
        (tmp_path / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))
        return [
            [path.stem for path in find_files(pattern, tmp_path)]
            for pattern in (str(tmp_path), f"{tmp_path}/*.parquet")
        ]

    return commit_and_list


def test_a_delta_table_has_only_the_files_that_are_live_in_its_log(commit_and_list, tmp_path):
    assert commit_and_list(0, {"add": {"path": "a.parquet"}}, {"add": {"path": "b.parquet"}}) == [["a", "b"]] * 2
    assert (
        commit_and_list(1, {"remove": {"path": "a.parquet"}}, {"add": {"path": "c%20d.parquet"}}) == [["b", "c d"]] * 2
    )
    checkpoint = pa.Table.from_pylist(
        [{"add": {"path": "b.parquet"}}, {"add": {"path": "c%20d.parquet"}}, {"add": None}]
    )
    pyarrow.parquet.write_table(checkpoint, tmp_path / f"_delta_log/{1:020}.checkpoint.parquet")
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    assert commit_and_list(2, {"remove": {"path": "b.parquet"}}) == [["c d"]] * 2


@pytest.mark.parametrize(
    ("version", "add_action", "cause"),
    [
        (0, {"path": "a.parquet", "deletionVector": {"cardinality": 1}}, "deletion vectors"),
        (0, {"path": "gone.parquet"}, "is missing"),
        (3, {"path": "a.parquet"}, "lacks version 0"),
    ],
)
def test_a_delta_table_that_cannot_be_read_completely_raises(commit_and_list, version, add_action, cause):
    with pytest.raises(StreamerError, match=cause):
        commit_and_list(version, {"add": add_action})


def test_an_iceberg_table_raises(tmp_path):
    for name in ("metadata/v1.metadata.json", "data/a.parquet"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with pytest.raises(StreamerError, match="Iceberg"):
        find_files(str(tmp_path / "data"), tmp_path)
