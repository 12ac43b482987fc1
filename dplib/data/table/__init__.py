"""Data sets of tables: rows of declared numbers and categories, each with a label."""

from dplib.data.table.reading import READER, read_inputs

__all__ = ["READER", "read_inputs"]
