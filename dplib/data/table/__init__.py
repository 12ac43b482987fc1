"""Data sets of tables: rows of declared numbers and categories, each with a label."""
