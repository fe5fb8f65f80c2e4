"""The buffered Parquet writer: lossless encodings, row groups and write errors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedmia.evaluation import parquet_stream
from fedmia.evaluation.parquet_stream import ParquetStream


@pytest.fixture
def tables(monkeypatch):
    rng = np.random.default_rng(0)
    tables = [
        pa.table(
            {
                "row": np.arange(500),
                "score": pa.array(rng.normal(size=500).astype("f"), mask=rng.random(500) < 0.2),
                "decision": rng.integers(2, size=500).astype("f"),
            }
        )
        for _ in range(7)
    ]
    monkeypatch.setattr(parquet_stream, "_ROW_GROUP_BYTES", 20_000)
    return tables


def write_tables(path, tables, *, keep_file=True):
    stream = ParquetStream(path, {"row": "DELTA_BINARY_PACKED"})
    try:
        for table in tables:
            stream.append(table)
    finally:
        stream.close(keep_file=keep_file)


def test_row_groups_span_tables_and_preserve_values(tmp_path, tables):
    path = tmp_path / "scores.parquet"
    write_tables(path, tables)
    assert pq.read_table(path).equals(pa.concat_tables(tables))
    metadata = pq.read_metadata(path)
    assert metadata.num_row_groups == 3
    assert "BYTE_STREAM_SPLIT" in metadata.row_group(0).column(1).encodings
    assert "RLE_DICTIONARY" in metadata.row_group(0).column(2).encodings


def test_discarded_file_is_deleted(tmp_path, tables):
    write_tables(tmp_path / "scores.parquet", tables, keep_file=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("table_count", [1, 3, 7])
def test_write_error_propagates_and_leaves_no_file(tmp_path, tables, monkeypatch, table_count):
    def fail_write(*_):
        raise OSError("disk full")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail_write)
    with pytest.raises(OSError, match="disk full"):
        write_tables(tmp_path / "scores.parquet", tables[:table_count])
    assert not list(tmp_path.iterdir())
