"""Helpers for tests that read recommendation lists from files with the `read_lists` fixture."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet

from tests.formats.messages import get_list_tuples


def encode_csv(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue().encode()


def encode_parquet(rows):
    buffer = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue().to_pybytes()


def get_item_lists(decoded):
    """Returns the item ids of each recommendation list."""
    return [item_ids for _, item_ids, *_ in get_list_tuples(decoded)]
