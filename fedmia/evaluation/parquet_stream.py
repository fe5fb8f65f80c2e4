"""Appends small tables to a Parquet file, in large row groups with compact lossless encodings."""

import inspect
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedmia.storage.permissions import create_private_file

_ROW_GROUP_BYTES = 16 * 2**20
_SAMPLE_SIZE = 4096
_MAX_DICTIONARY_SIZE = 512


class ParquetStream:
    """Buffers tables, and writes each full row group on a background thread.

    At most two row groups are in memory. The thread starts with the first full row group, so a
    process can fork until then. A write error is raised by a later `append` or by `close`.

    Args:
        path: The file, which is created with owner-only permissions on the first write.
        key_encodings: The Parquet encoding of each column that identifies rows. Only these
            columns get the statistics with which a reader skips row groups.
    """

    def __init__(self, path: Path, key_encodings: Mapping[str, str]) -> None:
        self._path = path
        self._key_encodings = key_encodings
        self._tables: list[pa.Table] = []
        self._buffered_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_write: Future[None] | None = None

    def append(self, table: pa.Table) -> None:
        """Add the rows of `table`, whose buffers must not be modified afterwards."""
        self._tables.append(table)
        self._buffered_bytes += table.get_total_buffer_size()
        if self._buffered_bytes >= _ROW_GROUP_BYTES:
            self._wait_for_write()
            self._pending_write = self._executor.submit(self._write_row_group, self._tables)
            self._tables = []
            self._buffered_bytes = 0

    def close(self, *, keep_file: bool) -> None:
        """Finish the file if `keep_file` is set. Otherwise, or if writing fails, delete it."""
        is_complete = False
        try:
            self._executor.shutdown()
            try:
                if keep_file:
                    self._wait_for_write()
                    if self._tables:
                        self._write_row_group(self._tables)
            finally:
                self._tables = []
                if self._writer is not None:
                    self._writer.close()
            is_complete = keep_file
        finally:
            if not is_complete:
                self._path.unlink(missing_ok=True)

    def _wait_for_write(self) -> None:
        if self._pending_write is not None:
            self._pending_write.result()

    def _write_row_group(self, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables).combine_chunks()
        if self._writer is None:
            options = self._select_write_options(table)
            self._writer = pq.ParquetWriter(
                create_private_file(self._path), table.schema, **options
            )
        self._writer.write_table(table)

    def _select_write_options(self, table: pa.Table) -> dict[str, Any]:
        """Return the `ParquetWriter` arguments for a file whose first row group is `table`."""
        encodings = dict(self._key_encodings)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_floating(column.type) and not _has_few_values(column):
                # Separates the compressible exponent bytes from the random mantissa bytes.
                encodings[name] = "BYTE_STREAM_SPLIT"
        options = {
            "compression": "zstd",
            "column_encoding": encodings,
            "use_dictionary": [name for name in table.column_names if name not in encodings],
            "write_statistics": list(self._key_encodings),
            "write_batch_size": 2**14,
        }
        # Recent PyArrow ends a page at 20,000 rows, which hides repetition between appended tables.
        if "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters:
            options["max_rows_per_page"] = 2**20
        return options


def _has_few_values(column: pa.ChunkedArray) -> bool:
    sample = column.take(np.arange(0, len(column), 1 + len(column) // _SAMPLE_SIZE))
    return len(sample.unique()) <= min(_MAX_DICTIONARY_SIZE, len(sample) // 4)
