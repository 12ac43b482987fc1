"""Preview a table before any settings name its columns, and judge what each column holds.

The file is opened as ingest opens it. Only the header and the separator of delimited text have to
be guessed from the rows, and ingest then finds them again from the names that were proposed.
"""

import csv
import io
import math
import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, zip_longest
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from dplib.data.ids import are_rounded
from dplib.data.io.code_books import seems_code_book
from dplib.data.io.files import find_files, open_sources
from dplib.data.io.formats.delimited import MAX_TITLE_LINES, DelimitedTable, PairsTable
from dplib.data.io.numbers import FORMULA_ERROR, MISSING, NO_READING, numbers_or_nulls, numbers_rows
from dplib.data.io.parse_cache import PADDING
from dplib.data.io.reader import open_source
from dplib.data.io.table import SEPARATORS, ColumnSpec, Dialect, Table, loose_text, refuse_too_wide
from dplib.data.io.times import Calendar
from dplib.errors import InputError

MOST_CATEGORIES = 100
FEW_CODES, MOST_CODES = 9, 30  # values, up to which a list is surely, and perhaps, one of codes
_JUDGED = 500  # cells
_NUMBER = r"(?i)^[+\-\x{2212}]?(\d[\d.,'\x{2019}\s]*|[.,]\d+)(e[+-]?\d+)?$|^[+-]?inf$"

# Names are matched in lower case, with a space between their words.
_THINGS = (  # which a person may have several of, or share with others
    "meter|house|home|account|premises?|dwelling|building|site|device|sensor|unit|lcl"
    "|metering point|supply point|z(ä|ae|a)hler|z(ä|ae|a)hlpunkt|compteur|contador"
)
_WHO = (
    f"{_THINGS}|household|customer|client|user|person|patient|author|subject|member"
    "|participant|respondent|employee|student|consumer|subscriber|reviewer|writer|speaker|sender"
    "|passenger|applicant|kunden?|patienten|haushalt|foyer|cliente|paciente|klant"
)
_KEY = "id|identifier|no|nr|nbr|num|number|nummer|code|key|ref|name|serial|uuid|hash"
_THING = re.compile(rf"({_THINGS}) ?({_KEY})?$|^(mpan|mprn|nmi|cups|pdl|prm|ean)$")
_PERSON = re.compile(
    rf"(.* )?({_WHO}) ?({_KEY})|(({_KEY})( de| du| of)? ?)?({_WHO})"
    r"|mpan|mprn|nmi|cups|pdl|prm|ean|ssn|mrn|e ?mail|phone"
)
_ID = re.compile(r"(.* )?(id|uuid|guid|uid|pid|serial|identifier)|id .*|(full|last|sur)? ?name")
_ROW_NUMBER = re.compile(r"|index|idx|row( (id|no|number))?|unnamed 0|index level 0|no|nr")
_NUMBERED = re.compile(r".+( no| nbr| num| number|nr|nummer|numero)")
_CODES = re.compile(
    r"(.* )?(type|status|category|class|source|disposition|reason|level|group|ward|department"
    r"|hospital|clinic|specialty|region|country|state|race|gender|sex|tariff|plan)"
    r" ?(id|code|cd|no|nr|key)"
)
_STANDARD_CODES = re.compile(
    r"(.* )?(diag|diagnosis|dx|icd ?\d*|drg|cpt|atc|zip|post ?code|postal|plz)( ?code)? ?\d*"
)
_QUANTITY = re.compile(
    r"\b(age|cost|price|amount|charges?|fee|income|salary|balance|total|count|score|weight|height"
    r"|premium|usage|consumption|verbrauch|kosten|betrag|preis|montant|importe|bedrag"
    r"|area|k?wh|(year|month|week|day|hour|minute)s?)\b"
)
_LABEL = re.compile(
    r"(.* )?(label|class|outcome|sentiment|diagnosis) ?\d?|target|y|category|rating|stars"
    r"|churn(ed)?|readmitted|died|survived"
)
_TIME = re.compile(r"time|date|stamp|tstp|epoch|unix|zeit|datum|\b(ts|t|dt|day|when|start|end)\b")
_TEXT = re.compile(
    r"(text|sentence|question|answer|input|output|prompt|response|source|summary|review|comment"
    r"|note|message|title|content|body|description|document|premise|file|mr|ref)s? ?\d?"
)
_FORMS_OF_IDS = (r"\w@\w", r"^\S*\d\d\S*$", r"^[A-ZÀ-Þ]\S+,?( [A-ZÀ-Þ]\S+)+$")
_BAND = r"^[<>≤≥]|^[\[(]?[\d.,]+k? ?(-|\x{2013}|to|, ) ?[\d.,]+\D{0,6}$|\+$"  # >300, [70-80), 65+
# A sum of money, a share, a clock, a month or quarter, a blood pressure, or an ICD-10 code.
_READING = (
    r"\p{Sc}|%$|^\d\d?:\d\d|^(19|20)\d\d[-/ ]?([QW]\d\d?)$|^(19|20)\d\d[-/][01]\d$"
    r"|^\d{2,3}/\d{2,3}$|^[A-Z]\d\d\.\d{1,2}$"
)
_MEASURES = r"(?i)^[kmg]?(wh?|varh?|va)$|^(m3|m³|°?[cf]|%|l|kg|mg|ml)$"
ROWS, _CELLS, _CHARACTERS = 20_000, 500_000, 4_000_000
_JUDGED_ROWS, _JUDGED_COLUMNS = 300, 40
_Rows = list[list[str]]


@dataclass(frozen=True, eq=False)
class Column:
    """A column's trimmed cells, with "" where one is empty."""

    name: str
    cells: pl.Series

    @classmethod
    def all_of(cls, names: list[str], cells: list[list[str]]) -> list[Self]:
        pairs = zip(names, cells, strict=True)
        return [cls(name.strip(), pl.Series(each, dtype=pl.String)) for name, each in pairs]

    @cached_property
    def words(self) -> str:
        """The name in lower case, with a space between its words."""
        parted = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=id$)", " ", self.name)
        return " ".join(re.findall(r"[^\W_]+", parted)).lower()

    @cached_property
    def is_filled(self) -> pl.Series:
        words = self.cells.str.to_lowercase()
        return ~(words.is_in(["", *MISSING]) | words.str.contains(FORMULA_ERROR))

    @cached_property
    def filled(self) -> pl.Series:
        return self.cells.filter(self.is_filled)

    @cached_property
    def distinct(self) -> int:
        return self.filled.n_unique()

    def mostly(self, pattern: str) -> bool:
        """Whether nine in ten of the filled cells match. The reader will point at the others."""
        judged = self._judged
        return 10 * judged.str.contains(pattern).sum() >= 9 * len(judged) > 0

    @cached_property
    def is_time(self) -> bool:
        """A long number may be a Unix time or an id, so there the name decides."""
        if self.mostly(r"^\d+([.,]\d+)?$") and not _TIME.search(self.words):
            return False
        return self.mostly(r"\d") and 10 * _are_times(self._judged).sum() >= 9 * len(self._judged)

    @cached_property
    def is_number(self) -> bool:
        # A logger may be offline for long, but codes like 1, 2 and "unknown" are no amounts.
        numbers = "|".join([_NUMBER, *(f"^{word}$" for word in NO_READING if self.fractions)])
        return self.mostly(numbers) and not (self.is_time or self._has_codes)

    @property
    def is_typed(self) -> bool:
        return self.is_number or self.is_time

    @cached_property
    def is_category(self) -> bool:
        """Whether it has few values, which recur."""
        return 0 < self.distinct <= min(MOST_CATEGORIES, len(self.filled) / 3)

    @cached_property
    def length(self) -> float:
        """The mean number of words. Chinese, Japanese and Thai have no spaces to count."""
        judged = self._judged
        letters = judged.str.count_matches(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")
        return float((judged.str.count_matches(r"\S+") + letters / 2).sum()) / max(len(judged), 1)

    @property
    def is_prose(self) -> bool:
        is_usual = 2 * len(self.filled) > len(self.cells) and "address" not in self.words
        is_varied = 20 * self.distinct > len(self.filled) or self.distinct > MOST_CATEGORIES
        return self.length >= 4.5 and is_usual and is_varied and not self.is_time

    @property
    def counts_rows(self) -> bool:
        """By its name or, unless that says whose they are, by cells that run from 1 to n."""
        return self.is_row_number or (numbers_rows(self.cells) and not self.may_name_a_person)

    @property
    def is_row_number(self) -> bool:
        is_unique = self.distinct == len(self.cells)
        return bool(_ROW_NUMBER.fullmatch(self.words)) and is_unique and self.mostly(r"^\d+$")

    @cached_property
    def may_name_a_person(self) -> bool:
        """By its name. `member` may hold yes and no, and `unit` kWh."""
        if not self.has_name_of_people:
            return False
        is_other = self.mostly(rf"{_MEASURES}|^(yes|no|true|false|y|n)$")
        is_flag = self.distinct == 2 and self.mostly("^[01]$") and not _ID.fullmatch(self.words)
        return self.distinct > 0 and not (is_other or is_flag or self.is_prose)

    @property
    def names_a_person(self) -> bool:
        return self.may_name_a_person and self._may_be_id

    @property
    def is_named_as_id(self) -> bool:
        is_named = bool(_ID.fullmatch(self.words)) and self._may_be_id and not self.is_row_number
        return is_named or self.names_a_person

    @cached_property
    def looks_like_ids(self) -> bool:
        """By its cells: many codes or names, or whole numbers that are spread as no amount is."""
        if self.is_surely_no_id or self.is_row_number:
            return False
        if 2 * are_rounded(self._judged).sum() > len(self._judged) and self.mostly(r"E\+1\d$"):
            return True  # as a spreadsheet leaves long ids
        if self.is_number:
            return self.mostly(r"^\d+$") and (self._has_even_digits or self._is_spread_like_ids)
        has_few_rows_each = len(self.filled) < 8 * self.distinct
        if not self.has_form_of_ids:
            most = MOST_CODES if has_few_rows_each else MOST_CATEGORIES
        else:  # A43 may be a code, and K-1043 hardly
            most = FEW_CODES if has_few_rows_each or self.mostly(r"\D\d{3}|@") else MOST_CODES
        return self.length < 4 and self.distinct > most

    @property
    def has_form_of_ids(self) -> bool:
        """Whether its cells are addresses, codes with digits, or full names, however few."""
        return self.mostly("|".join(_FORMS_OF_IDS))

    @cached_property
    def is_surely_no_id(self) -> bool:
        """Times, costs, bands, units of measure, named amounts, and codes such as diagnoses."""
        if not self._may_be_id or self.mostly(f"{_READING}|{_MEASURES}"):
            return True
        is_band = self.distinct <= MOST_CODES and self.mostly(_BAND)
        is_text = self.has_name_of_texts and self.length > 1.5
        is_standard_code = bool(_STANDARD_CODES.fullmatch(self.words))
        return is_band or self.has_name_of_quantities or is_text or is_standard_code

    @property
    def is_code_list(self) -> bool:
        """Whether its few values say what kind a record is, and not whose."""
        if self.may_name_a_person or self.words in ("id", "name") or not self.is_category:
            return False
        return self.has_name_of_codes or self.distinct <= FEW_CODES

    @property
    def has_name_of_codes(self) -> bool:
        return bool(_CODES.fullmatch(self.words) or _STANDARD_CODES.fullmatch(self.words))

    @property
    def has_name_of_quantities(self) -> bool:
        return bool(_QUANTITY.search(self.words)) and not _NUMBERED.fullmatch(self.words)

    @property
    def has_name_of_things(self) -> bool:
        return bool(_THING.search(self.words))

    @property
    def is_measure(self) -> bool:
        return self.is_number and not (self.is_named_as_id or self.is_row_number)

    @property
    def is_named_as_label(self) -> bool:
        return self.has_name_of_labels and 1 < self.distinct <= MOST_CATEGORIES

    @property
    def has_name_of_labels(self) -> bool:
        return bool(_LABEL.fullmatch(self.words))

    @property
    def has_name_of_ids(self) -> bool:
        """Whatever its cells. In capitals, NO is a gas."""
        is_for_rows = bool(_ROW_NUMBER.fullmatch(self.words)) and self.name != "NO"
        return is_for_rows or bool(_ID.fullmatch(self.words))

    @property
    def has_name_of_people(self) -> bool:
        return bool(_PERSON.fullmatch(self.words))

    @property
    def has_name_of_texts(self) -> bool:
        return bool(_TEXT.fullmatch(self.words))

    @property
    def has_name_of_times(self) -> bool:
        return not self.name or bool(_TIME.search(self.words))

    def numbers(self, decimal: str | None) -> pl.Series:
        """Null where a cell is no number. The reader will point at those, and at doubtful marks."""
        return numbers_or_nulls(self.cells, decimal).fill_nan(None)

    @property
    def has_usual_name(self) -> bool:
        """Whether its name is one that headers have, and records hardly."""
        is_known = any(each.fullmatch(self.words) for each in (_PERSON, _ID, _LABEL, _TEXT))
        is_for_times = self.is_time and self.has_name_of_times
        return is_for_times or (is_known and len(self.words.split()) <= 2)

    @property
    def is_named_like_its_cells(self) -> bool:
        """Whether its name has the form of its cells, and that is a code's, address's or name's."""
        form = next((each for each in _FORMS_OF_IDS if re.search(each, self.name)), None)
        is_text = not (self.is_typed or self.is_prose or self.has_usual_name)
        return bool(is_text and form and self.mostly(form))

    @cached_property
    def fractions(self) -> int:
        return int(self.filled.str.contains(r"^-?\d*[.,]\d*[1-9]\d*$").sum())

    def resembles(self, cell: str) -> bool | None:
        """Whether a cell could be one of this column's, or None if that cannot be told."""
        one = pl.Series([cell])
        if cell.lower() in ("", *MISSING):
            return None
        if self.is_typed:
            return bool((_are_times(one) if self.is_time else one.str.contains(_NUMBER)).all())
        if self.is_category:
            return cell in self.filled
        return len(cell.split()) > 3 if self.is_prose else None

    @property
    def _may_be_id(self) -> bool:
        """A few ids like 7.1 do not make a column one of measurements."""
        return 10 * self.fractions < len(self.filled) and not (self.is_time or self.is_prose)

    @property
    def _has_even_digits(self) -> bool:
        """Whether its whole numbers are padded, very long, or of one length and recurring."""
        if not self.mostly(r"^\d{3,}$") or self.mostly(r"0$|^(19|20)\d\d$"):  # amounts, years
            return False
        if self.filled.str.starts_with("0").any() or self.mostly(r"^\d{8,}$"):
            return True
        is_even = self.mostly(r"^\d{4,}$") and self.filled.str.len_bytes().n_unique() == 1
        return is_even and 2 * self.distinct <= len(self.filled)

    @property
    def _is_spread_like_ids(self) -> bool:
        """Whether its many whole numbers were handed out, in turn or at random, and not measured.

        Amounts crowd at one end of their range, leave gaps in it, and recur only by chance.
        """
        numbers = self.filled.cast(pl.Int64, strict=False).drop_nulls().to_numpy()
        values, counts = np.unique(numbers, return_counts=True)
        rows, many = len(numbers), len(values)
        if many <= MOST_CODES or 5 * counts.max() > rows or self.mostly(r"[05]$|^(19|20)\d\d$"):
            return False
        if _NUMBERED.fullmatch(self.words):
            return True
        width = float(values[-1]) - float(values[0]) + 1
        if many == rows:  # a number for each record
            return bool(values[0] >= 1000 and (width < 2 * many or (np.diff(numbers) > 0).all()))
        is_flat = abs(np.median(numbers) - values[0] - width / 2) < width / 6
        drawn = -width * math.expm1(-rows / width)  # the different values that chance would give
        is_sparse = width > 3 * many and rows - many > 10 + 4 * (rows - drawn)
        if is_sparse:
            return bool(is_flat or self.mostly(r"^\d{7,}$"))
        is_gapless = many == width > drawn + 3
        is_from_one = values[0] <= 2 and many > max(MOST_CATEGORIES, width / 2, rows / 20)
        return bool(is_flat and (is_gapless or is_from_one))

    @property
    def _has_codes(self) -> bool:
        """Many like V57 among its numbers, as in a column of diagnoses. A few would be slips."""
        codes = self.filled.filter(self.filled.str.contains(r"^[A-Z]{1,2}\d+(\.\d+)?$"))
        return codes.n_unique() >= 5 and 500 * len(codes) > len(self.filled)

    @cached_property
    def _judged(self) -> pl.Series:
        return self.filled.gather_every(len(self.filled) // _JUDGED + 1)


def times_of(text: pl.Series, order: str) -> pl.Series:
    """Null where a cell is no time in that order of day and month."""
    calendar = Calendar(order)
    rows = calendar.rows_of(text)
    return calendar.parsed["time"].gather(rows)


def _are_times(text: pl.Series) -> pl.Series:
    return times_of(text, "day-first").is_not_null() | times_of(text, "month-first").is_not_null()


@dataclass(frozen=True)
class Peek:
    """A table's first rows. Without a header the names are made up, and never a record's."""

    names: list[str]
    cells: list[list[str]]  # by column
    has_header: bool = True
    is_doubtful: bool = False  # the header may yet be a record, and is not to be shown
    is_keyed: bool = False  # each record names its own cells, so any one may add a name


def peek(path: str, encoding: str | None, has_header: bool | None = None) -> Peek:
    """Preview the largest file under `path` and, of a workbook, the longest sheet."""
    spec, (file, member) = ColumnSpec(whole=True), _largest(path, encoding)
    with closing(open_sources(file, encoding)) as sources:
        source = next(islice(sources, member, None))
        tables = open_source(source, spec, Dialect(encoding), Counter())
        found = [_peek(table, has_header) for table in tables]
    longest = max(found, key=lambda each: len(each.cells[0]) if each.cells else 0)
    if not (longest.cells and longest.cells[0]):
        raise InputError(
            f"{file}: has no rows of two or more cells, with commas, semicolons, tabs or bars "
            "between them. Export it again, as CSV with a header."
        )
    return longest


def _largest(path: str, encoding: str | None) -> tuple[Path, int]:
    """The largest file that seems no code book, and its number within any archive."""
    ranked = (
        (not seems_code_book(source, ColumnSpec()), source.size, file, member)
        for file in find_files(path, "--data")
        for member, source in enumerate(open_sources(file, encoding))
    )
    return max(ranked, key=lambda each: each[:2])[2:]


def _peek(table: Table, has_header: bool | None) -> Peek:
    if isinstance(table, DelimitedTable) and not isinstance(table, PairsTable):
        return _delimited(table.sample(_CHARACTERS), table.file, has_header)
    width = len(table.names)
    head = islice(table.rows(), ROWS if table.is_keyed else _most_rows(width))
    rows = [[*map(loose_text, cells)] for _, cells in head]
    return Peek(table.names, _by_column(rows, width), is_keyed=table.is_keyed)


def _most_rows(width: int) -> int:
    return min(ROWS, _CELLS // max(width, 1) + _JUDGED_ROWS)


def _delimited(text: str, file: str, has_header: bool | None) -> Peek:
    # The comma comes last, since decimal commas can also give every row as many cells.
    ways = [*((each, csv.QUOTE_MINIMAL) for each in reversed(SEPARATORS)), ("\t", csv.QUOTE_NONE)]
    way = max(ways, key=lambda way: _evenness(_split(text, way, _JUDGED_ROWS)))
    head = _split(text, way, _JUDGED_ROWS)
    if _evenness(head) < 0.3:
        return Peek([], [])
    width = _usual_width(head)
    refuse_too_wide(range(width), file)
    rows = _split(text, way, _most_rows(width))
    at = None if has_header is False else _header_row(head, width)
    if at is None and has_header:
        at = next(number for number, row in enumerate(head) if len(row) == width)
    if at is None:
        names = [f"column_{number}" for number in range(1, width + 1)]
        return Peek(names, _by_column([row for row in rows if len(row) >= width], width), False)
    names = rows[at]
    cells = _by_column([row for row in rows[at + 1 :] if row != names], len(names))
    columns = Column.all_of(names[:_JUDGED_COLUMNS], cells[:_JUDGED_COLUMNS])
    return Peek(names, cells, is_doubtful=not has_header and _may_be_a_record(columns))


def _may_be_a_record(columns: list[Column]) -> bool:
    """Whether the names could be cells. A short text or a rare label is no proof of a header."""
    if any(each.name in each.filled for each in columns if not each.is_typed):
        return True
    if any(each.is_named_like_its_cells for each in columns):
        return True
    if any(each.has_usual_name for each in columns):
        return False
    measures = [each for each in columns if each.is_typed and not each.looks_like_ids]
    votes = [each.resembles(each.name) for each in measures]  # an id may be a word among numbers
    return any(votes) or False not in votes


def _split(text: str, way: tuple[str, int], most: int) -> _Rows:
    separator, quoting = way
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=quoting,  # type: ignore[arg-type]
        skipinitialspace=True,
    )
    rows: _Rows = []
    with suppress(csv.Error):  # the reader proper will say where
        trimmed = ([cell.strip(PADDING) for cell in row] for row in reader)
        for row in islice(filter(any, trimmed), most):
            rows.append(row)
    return rows


def _usual_width(rows: _Rows) -> int:
    return Counter(map(len, rows[len(rows) // 2 :])).most_common(1)[0][0]


def _evenness(rows: _Rows) -> float:
    """The share of the rows that have the usual number of cells, if that is several."""
    if not rows or (width := _usual_width(rows)) == 1:
        return 0
    return sum(len(row) == width for row in rows) / len(rows)


def _by_column(rows: _Rows, width: int) -> list[list[str]]:
    columns = zip_longest(range(width), *rows, fillvalue="")
    return [[*map(str, column[1:])] for column in islice(columns, width)]


def _header_row(rows: _Rows, width: int) -> int | None:
    """The row that is unlike those below it, and names their columns. Titles do not."""
    later = _by_column(rows[min(len(rows) // 2, MAX_TITLE_LINES) :], min(width, _JUDGED_COLUMNS))
    columns = Column.all_of([""] * len(later), later)
    used = [at for at, column in enumerate(columns) if len(column.filled)]
    found, records = None, 0
    for at, row in enumerate(rows[: MAX_TITLE_LINES + 1]):
        cells = row + [""] * width
        # pandas leaves its index unnamed.
        is_full = all(cells[each] for each in used[1:]) and any(cells[1:])
        votes = [column.resembles(cell) for cell, column in zip(cells, columns, strict=False)]
        if is_full and (_is_header(votes, columns) if found is None else not any(votes)):
            found = at  # or a line like "Customer,Smith", which a later one will replace
            if not any(each.is_typed for each in columns):
                break
        elif (records := records + (is_full and not _is_header(votes, columns))) > 2:
            break
    return found


def _is_header(votes: list[bool | None], columns: list[Column]) -> bool:
    """`votes` says for each cell of a row whether it resembles its column."""
    if times := [vote for vote, column in zip(votes, columns, strict=True) if column.is_time]:
        return not any(times)  # the other names may be numbers: ids, or hours
    return votes.count(True) < max(votes.count(False), 1)
