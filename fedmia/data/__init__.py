"""Loads files, DataFrames and named data sets as an encoded `Table`."""
