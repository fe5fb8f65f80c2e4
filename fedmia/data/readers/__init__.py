"""File format readers, which return a `RawTable`."""
