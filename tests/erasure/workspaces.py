"""Small data with a marked unit, and a search for its id that shares no code with dplib's."""

import bz2
import gzip
import io
import lzma
import subprocess
import zipfile

import pyarrow.parquet as pq
import xlsxwriter

GONE, STAY = "zebra-4471", ["apple-1001", "mango-2002"]
EVERYONE = [STAY[0], GONE, STAY[1]]
PRIVATE = {"population": 10, "budget": {"epsilon": 7, "delta": 1e-5}}
HOMES = {"kind": "series", "unit": "meter", "time": "time", "values": ["kwh"]} | PRIVATE
BILLS = {"kind": "table", "unit": "customer", "numbers": {"age": [0, 99]}, "label": "paid"}
BILLS |= {"classes": ["no", "yes"]} | PRIVATE
WIDE = HOMES | {"layout": "column-per-unit"}
NOTES = {"kind": "text", "unit": "customer", "input": ["note"], "label": "paid", "quoted": True}
NOTES |= {"classes": ["no", "yes"]} | PRIVATE
IMAGES = {"kind": "images", "shape": [4, 4], "classes": ["a", "b"], "unit": "patient"} | PRIVATE
IMAGES |= {"labels": "data/labels.csv"}
TIMES = [f"2024-01-01 0{hour}:00" for hour in range(3)]


def readings(units, end="\n"):
    rows = [f"{unit},{time},0.{len(unit)}0" for time in TIMES for unit in units]
    return end.join(["meter,time,kwh", *rows, ""])


def bills(units):
    return "".join(["customer,age,paid\n", *(f"{unit},40,yes\n" for unit in units)])


def wide(units, separator=",", quote=""):
    rows = [["time", *units], *([time, *(f"0.{ord(u[0])}" for u in units)] for time in TIMES)]
    return "".join(separator.join(quote + cell + quote for cell in row) + "\r\n" for row in rows)


def labels(owners):
    return "".join(["file,label,patient\n", *(f"{file},a,{u}\n" for file, u in owners.items())])


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def workbook(text, formula=False):
    with xlsxwriter.Workbook(packed := io.BytesIO()) as book:
        for sheet in (book.add_worksheet(), book.add_worksheet()):
            sheet.write(0, 1, "=1+1" if formula else "Export")
            for number, line in enumerate(text.splitlines(), 2):
                sheet.write_row(number, 1, line.split(","))
        sheet.hide()
    return packed.getvalue()


def unpacked(content):
    """All that a file holds, with the names of an archive's members."""
    for start, library in ((b"\x1f\x8b", gzip), (b"\xfd7zXZ", lzma), (b"BZh", bz2)):
        if content.startswith(start):
            return unpacked(library.decompress(content))
    if content.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        return b"".join(name.encode() + unpacked(archive.read(name)) for name in archive.namelist())
    if content.startswith(b"PAR1"):
        table = pq.ParquetFile(io.BytesIO(content)).read()
        chunks = [chunk for column in table.columns for chunk in column.chunks]
        cells = [getattr(chunk, "dictionary", chunk).to_pylist() for chunk in chunks]
        metadata = [table.schema.metadata, *(field.metadata for field in table.schema)]
        return content + repr([table.schema.names, metadata, cells]).encode()
    return content


def holders(folder, id=GONE):
    """The files whose names or contents have an id. SQLite's free pages and git's objects count."""
    found, wanted = [], id.lower().encode()
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        content = unpacked(file.read_bytes()) if file.is_file() else b""
        if wanted in (name.encode() + content).replace(b"\0", b"").lower():
            found.append(name)
    if (folder / ".git").is_dir():
        command = ["git", "cat-file", "--batch-all-objects", "--batch"]
        found += [".git"] * (wanted in subprocess.check_output(command, cwd=folder).lower())
    return found
