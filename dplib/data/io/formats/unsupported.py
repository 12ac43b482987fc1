"""Refuse a format that is not read by its name, and say what to export in its place."""

import re
from collections import Counter
from collections.abc import Iterator

from dplib.data.io.files import Source
from dplib.data.io.table import ColumnSpec, Dialect, Table
from dplib.errors import InputError

_CSV = "Export it as CSV or Parquet"
_LONG = "Export it as CSV, with a row for each reading: the id, the time and the value"
_ORIGINAL = "Ask for the table behind it, as CSV or Excel"
_RENAME = "Give its name the ending of that format"
_TSF = rb"(?im)^@(frequency|horizon|missing|equallength)\s"

# The name, the first bytes, the endings that also show it if the file is no text, and the remedy.
_FORMATS: list[tuple[str, bytes | None, str, str]] = [
    ("a Monash .tsf", _TSF, "", _LONG),
    ("an sktime .ts", rb"(?im)^@problemName\s", "", _LONG),
    ("a NEM13", rb'^\W{0,4}100"?,"?NEM13', "", "Ask for interval readings, in NEM12"),
    ("an EDIFACT", rb"^UNA:\+|^UNB\+UNO", "", _LONG),
    ("an HL7", rb"^(MSH|FHS|BHS)\|\^~", "", _CSV),
    ("a SAS", rb"^\0{12}\xc2\xea\x81\x60|^HEADER RECORD\*{7}", ".sas7bdat .xpt", _CSV),
    ("a Stata", rb"^<stata_dta>", ".dta", f"{_CSV}, with `export delimited`"),
    ("an SPSS", rb"^\$FL[23]|SPSS PORT FILE", ".sav .zsav .por", _CSV),
    ("an R", rb"^RD[XA][23]\n|^X\n\0\0\0", ".rds .rda .rdata", f"{_CSV}, with `write.csv`"),
    ("a MATLAB", rb"^MATLAB \d\.\d MAT", ".mat", f"{_CSV}, with `writetable`"),
    ("a NetCDF", rb"^CDF[\x01\x02\x05]", ".nc", _CSV),
    ("an HDF5", rb"^\x89HDF\r\n", ".h5 .hdf5 .hdf", _CSV),
    ("an SQLite", rb"^SQLite format 3\0", ".sqlite .sqlite3", "Export one table as CSV"),
    ("a DuckDB", rb"(?s)^.{8}DUCK.\0", ".duckdb", "Export one table as CSV or Parquet"),
    ("an Access", rb"^\0\x01\0\0Standard (Jet|ACE)", ".mdb .accdb", "Export one table as CSV"),
    ("a dBase", None, ".dbf", _CSV),
    ("a Feather or Arrow", rb"^(ARROW1\0|FEA1\0)", ".feather .arrow .ipc", _CSV),
    ("an Avro", rb"^Obj\x01", ".avro", _CSV),
    ("an ORC", None, ".orc", _CSV),
    ("a NumPy", rb"^\x93NUMPY", ".npz", _CSV),
    ("a pickle", rb"^\x80[\x02-\x05]", ".pkl .pickle .pt .joblib", _CSV),
    ("a DICOM", rb"(?s)^.{128}DICM\x02\0", ".dcm", "Export the pictures as PNG"),
    ("a PDF", rb"^%PDF-", "", _ORIGINAL),
    ("a word processor's", rb"^\{\\rtf", ".doc .docx .odt", _ORIGINAL),
    ("an Apple Numbers", None, ".numbers", "Export it as CSV or Excel"),
    ("an HTML", rb"(?i)^\W*<(!doctype html|html|head|meta|table)[\s>]", "", "Save it as CSV"),
    ("a Parquet", rb"^PAR1\x15", "", _RENAME),
    ("an Excel or ZIP", rb"^PK\x03\x04|^\xd0\xcf\x11\xe0", "", _RENAME),
    ("a gzip", rb"^\x1f\x8b", "", _RENAME),
    ("a RAR", rb"^Rar!\x1a", "", "Unpack it"),
]


def refuse_unsupported(
    source: Source, spec: ColumnSpec, dialect: Dialect, counts: Counter[str]
) -> Iterator[Table]:
    """An ending alone refuses no text, since delimited text is read under any name."""
    start, is_binary = source.start, "\0" in source.head or "\ufffd" in source.head
    for name, signature, endings, remedy in _FORMATS:
        is_named = is_binary and source.suffix in endings.split()
        if is_named or (signature and re.search(signature, start)):
            raise InputError(f"{source.name}: is {name} file, which is not read as such. {remedy}.")
    return iter(())
