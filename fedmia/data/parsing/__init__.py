"""Infers the types of a raw table's columns."""
