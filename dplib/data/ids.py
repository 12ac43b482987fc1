"""The ids of units, read in one way for every kind of data, so that one person is one unit.

Three sorts of id break that: two spellings of one id, an id that was rounded as a float and may now
be several people's, and the name of a total or of a missing value. `Roster` refuses all three.
An id's unit follows from that id and the keys alone. Other rows can only turn it into an error.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from decimal import Decimal

import polars as pl

from dplib.data.io.numbers import MISSING
from dplib.errors import InputError
from dplib.params.datasets import IdRules

_GROUPED = r"^[+-]?[1-9][0-9]{0,2}(?:(?:[, '][0-9]{3})+|(?:\.[0-9]{3}){2,})$"
_NUMBER = r"^[+-]?[0-9]{1,40}(?:[.,][0-9]{0,40})?(?:E[+-]?0?[0-9]{1,2})?$"


def with_plain_spaces(ids: pl.Series) -> pl.Series:
    return ids.str.replace_all(r"\s+", " ")


def unquoted(ids: pl.Series) -> pl.Series:
    """Remove the quoting that tells a spreadsheet that a cell is text: '1001, ="1001" or "1001"."""
    bare = ids.str.replace(r"""^(?:'?=?"+(.*?)"+|'(.*)'|['\x{2019}](.*))$""", "${1}${2}${3}")
    return bare.str.strip_chars()


def _in_capitals(ids: pl.Series) -> pl.Series:
    """Fold to capitals, which leaves most ids as they are, and so in the same split."""
    return ids.str.normalize("NFKC").str.to_lowercase().str.to_uppercase().str.strip_chars()


def _without_zeros(ids: pl.Series) -> pl.Series:
    return ids.str.replace(r"^([+-]?)0+([0-9])", "${1}${2}")


def _as_numbers(ids: pl.Series) -> pl.Series:
    is_number = ids.str.contains(f"{_GROUPED}|{_NUMBER}") & ~ids.str.contains("^[0-9]+$")
    spelt = ids.filter(is_number).unique()
    return ids.replace(spelt, pl.Series(map(_in_full, spelt), dtype=pl.String))


def _in_full(number: str) -> str:
    if re.match(_GROUPED, number):
        number = re.sub("[,. ']", "", number)
    whole, _, fraction = f"{Decimal(number.replace(',', '.')):f}".partition(".")
    return f"{whole}.{fraction}".rstrip("0").removesuffix(".")


_STEPS: dict[str, Callable[[pl.Series], pl.Series]] = {
    "the kind or number of its spaces": with_plain_spaces,
    "a spreadsheet's quoting": unquoted,
    "letter case or width": _in_capitals,
    "leading zeros": _without_zeros,
    "how its number is written (a point, an exponent, a sign or thousands)": _as_numbers,
}


def folded_ids(ids: pl.Series) -> pl.Series:
    """One spelling for all the ways to write each id."""
    for step in _STEPS.values():
        ids = step(ids)
    return ids


def other_readings(ids: pl.Series) -> pl.Series:
    """The other reading of an id like 1.010 or 7,000 (fraction or thousands), or else null."""
    parts = unquoted(ids).str.extract_groups(r"^([1-9][0-9]{0,2})([.,])([0-9]{3})$").struct.unnest()
    whole, mark, rest = parts
    return _as_numbers(whole + mark.replace({".": ",", ",": "."}) + rest)


def difference(one: str, other: str) -> str:
    """Describe the difference between two ids that fold to the same."""
    pair = pl.Series([one, other])
    return next(name for name, step in _STEPS.items() if (pair := step(pair)).n_unique() == 1)


EXACT_FLOATS = 2**53  # every whole number below this is a float of its own
ROUNDED_ID = (
    "the unit's id was stored as a rounded number, as spreadsheets do with long ones, so several "
    "units may share it. Export the ids again from their source, as text."
)
_SHORT_POWER = 10  # R writes 100000 as 1e+05; spreadsheets round from 1E+11
_FLOAT = r"^-?(?:\d[.,](\d+)[eE]\+?(\d{1,3})|\d[eE]\+(\d{1,3})|\d{16,}[.,]0+)$"
# Writers that round keep six digits, or pad with zeros.
_SHORTEST = r"^-?[1-9][.,][0-9]{0,3}[1-9][eE]\+?([0-9]{1,3})$"


def is_rounded(id: str) -> bool:
    """Whether an id went through a float, as 8.71680E+17 did and a code like 12E3 did not."""
    if not (match := re.match(_FLOAT, id)):
        return False
    decimals, power, bare_power = match.groups()
    if bare_power:
        return int(bare_power) > _SHORT_POWER
    lacks_digits = bool(decimals) and len(decimals) < int(power)
    return lacks_digits or abs(float(id.replace(",", "."))) >= EXACT_FLOATS


def are_rounded(ids: pl.Series) -> pl.Series:
    suspects = ids.filter(ids.str.contains(_FLOAT)).unique()
    return ids.is_in([*filter(is_rounded, suspects)]).fill_null(False)


def may_be_exact(id: str, longest: int) -> bool:
    """Whether an id like 1.5e+07 is exact, as in a file that writes 8-digit ids in full."""
    match = re.match(_SHORTEST, id)
    return match is not None and int(match[1]) <= min(_SHORT_POWER, longest - 1)


def digits_in_full(ids: pl.Series) -> pl.Series:
    """The digits of each whole number, or 0. Leading zeros show that one was kept as text."""
    return ids.str.extract(r"^-?([1-9][0-9]*)(?:[.,]0+)?$").str.len_bytes().fill_null(0)


def are_rounded_floats(ids: pl.Series) -> pl.Series:
    """Which ids in a column of floats have more digits than the type can hold."""
    return ids.fill_nan(None).abs() >= (2**24 if ids.dtype == pl.Float32 else EXACT_FLOATS)


_SUMMARY = re.compile(
    r"\w*(total|totaal|gesamt|durchschnitt|mittelwert|gemiddeld)\w*|\w*summen?|summen\w+|sums?"
    r"|suma|somme|averages?|avg|mean|median|moyenne|promedio|aggregated?|maximum|minimum"
)
HINT_OF_A_TOTAL = "(?i)" + re.sub(r"\\w[*+]", "", _SUMMARY.pattern)  # quick, and never misses one
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Within a random code, a short word turns up by chance.
_WORDS = re.compile(r"(?:[^\W\d_a-z]*|[^\W\d_A-Z]*|(?:kWh|[A-Z][^\W\d_A-Z]{2,})+)\d*")
_ONLY_A_TOTAL = (
    r"(?i)^\W*(?:(?:grand|sub|overall)[ _-]?)?"
    r"(?:totals?|totale|totaal|(?:gesamt|zwischen)?summe|(?:ins)?gesamt|sum|average|avg|mean)\W*$"
)


def is_summary(name: str) -> bool:
    """Whether a word of the name is one for a total or an average, as in `TotalFeeder1`."""
    words = re.findall(r"[^\W\d_]+", _CAMEL_HUMP.sub(" ", name))
    return any(_SUMMARY.fullmatch(word.lower()) for word in words)


def are_totals(ids: pl.Series) -> pl.Series:
    """Which ids name a total, like `Feeder 1 total`. An address or a random code does not."""

    def is_total(id: str) -> bool:
        return any(_WORDS.fullmatch(part) and is_summary(part) for part in re.split(r"[\W_]+", id))

    suspects = ids.filter(ids.str.contains(HINT_OF_A_TOTAL) & ~ids.str.contains("@"))
    return ids.is_in([*filter(is_total, suspects.unique())])


def are_only_totals(ids: pl.Series) -> pl.Series:
    """Which ids are a word for a total and nothing else, and so cannot be somebody's name."""
    return ids.str.contains(_ONLY_A_TOTAL)


Place = Callable[[int], str]  # points at the id in a line, without quoting it

_WORDS_FOR_NONE = "|".join(map(re.escape, ["", "<na>", "(null)", *MISSING]))
_NO_ID = rf"(?:{_WORDS_FOR_NONE}|[+-]?inf(?:inity)?|#[a-z/0]+[!?])"  # the last, as in #REF!
_HINT_OF_NOBODY = rf"{HINT_OF_A_TOTAL}|^\W*{_NO_ID}\W*$"
_NO_UNIT = "A sum over units is no unit, and would reveal them. Remove such rows, or set"
_IS_A_TOTAL = f"the unit's id is a word for a total or an average. {_NO_UNIT} `total_ids: skip`."
_LIKE_A_TOTAL = (
    f"the unit's id has a word for a total or an average. {_NO_UNIT} `total_ids: skip`. If such "
    "ids are people's own, set `total_ids: keep`."
)
_MISSING = (
    "the unit's id is a word for a missing value, so its rows may be anyone's. Fill it in, or set "
    "`missing_ids: skip` to leave such rows out. If it is one unit's real id, set "
    "`missing_ids: keep`."
)


# Says which ids are those of erased units. `dplib.data.erased.leaving_out` sets it.
LEFT_OUT: ContextVar[Callable[[pl.Series], pl.Series] | None] = ContextVar("left_out", default=None)


class Roster:
    """Gathers the ids of a data set's files. Call `add` for each part of each, then `check`."""

    def __init__(self, rules: IdRules) -> None:
        self._rules, self._are_erased = rules, LEFT_OUT.get()
        self._places: list[Place] = []
        self._parts: list[pl.DataFrame] = []
        self._longest: Counter[str] = Counter()

    def units(self, ids: pl.Series) -> pl.Series:
        """The unit of each id, or null if its rows are to be left out."""
        rules = self._rules
        units = folded_ids(ids) if rules.similar_ids == "same" else ids
        if self._are_erased:
            units = units.clone().set(self._are_erased(ids), None)
        if not ids.str.contains(_HINT_OF_NOBODY).any():
            return units
        is_nobody = (are_only_totals if rules.total_ids == "keep" else are_totals)(unquoted(ids))
        if rules.missing_ids != "keep":
            is_nobody |= _say_missing(ids)
        return units.clone().set(is_nobody.fill_null(False), None)

    def is_erased(self, id: str) -> bool:
        """Whether an id is that of an erased unit."""
        return bool(self._are_erased and self._are_erased(pl.Series([id])).any())

    def refuse_nobodies(self, ids: pl.Series, lines: pl.Series, place: Place) -> None:
        """Refuse the id of a total or of a missing value, unless a key says what to do with it."""

        def refuse(is_wrong: pl.Series, problem: str, **remedies: list[str]) -> None:
            if is_wrong.any():
                raise InputError(f"{place(lines.filter(is_wrong)[0])}: {problem}", remedies)

        if not ids.str.contains(_HINT_OF_NOBODY).any():
            return
        if not self._rules.total_ids:
            bare = unquoted(ids)
            refuse(
                are_totals(bare) & ~are_only_totals(bare), _LIKE_A_TOTAL, total_ids=["skip", "keep"]
            )
            refuse(are_only_totals(bare), _IS_A_TOTAL, total_ids=["skip"])
        if not self._rules.missing_ids:
            refuse(_say_missing(ids), _MISSING, missing_ids=["skip", "keep"])

    def add(self, ids: pl.Series, lines: pl.Series, place: Place, file: str) -> None:
        """Note some ids of a file, each with its line."""
        self.note_digits(digits_in_full(ids), file)
        rows = pl.DataFrame({"id": ids, "line": lines.cast(pl.Int64)})
        self._parts.append(rows.with_columns(part=len(self._places), file=pl.lit(file)))
        self._places.append(place)

    def note_digits(self, digits: pl.Series, file: str) -> None:
        """Note how long the numbers are that a file writes in full, by `digits_in_full`."""
        self._longest[file] = max(self._longest[file], digits.to_numpy().max(initial=0))

    def check(self) -> None:
        """Refuse an id that several units may share, and two ids that one unit may have."""
        if not self._parts:
            return
        rows = pl.concat(self._parts, rechunk=True).filter(pl.col("id") != "")
        rows = rows.unique(["id", "file"], keep="first", maintain_order=True)
        rows = rows.filter(self.units(rows["id"]).is_not_null())
        bare = rows.with_columns(id=unquoted(rows["id"]))
        for row in bare.filter(are_rounded(bare["id"])).iter_rows(named=True):
            if not may_be_exact(row["id"], self._longest[row["file"]]):
                raise InputError(f"{self._places[row['part']](row['line'])}: {ROUNDED_ID}")
        if self._rules.similar_ids != "same":
            self._refuse_similar(rows.unique("id", keep="first", maintain_order=True))
        if self._rules.similar_ids != "different":
            self._refuse_ambiguous(rows)

    def spellings(self) -> dict[str, str]:
        """Each unit's id as the files first have it."""
        ids = pl.concat([pl.Series(dtype=pl.String), *(part["id"] for part in self._parts)])
        pairs = zip(self.units(ids).reverse(), ids.reverse(), strict=True)
        return {unit: id for unit, id in pairs if unit is not None}

    def _refuse_similar(self, rows: pl.DataFrame) -> None:
        # Nobody tells two people apart by spaces alone.
        are_different = self._rules.similar_ids == "different"
        keys = (with_plain_spaces if are_different else folded_ids)(rows["id"])
        if (is_first := keys.is_first_distinct()).all():
            return
        pair = rows.filter(keys == keys.filter(~is_first)[0]).head(2)
        first, second = (self._places[part](line) for part, line in pair["part", "line"].rows())
        remedy = "If such ids are one unit's, write each in one way, or set `similar_ids: same`."
        ways = ["same"]
        if with_plain_spaces(pair["id"]).n_unique() > 1:
            remedy += " If they are different units', set `similar_ids: different`."
            ways.append("different")
        raise InputError(
            f"{second}: the unit's id differs only in {difference(*pair['id'])} from that at "
            f"{first}. {remedy}",
            {"similar_ids": ways},
        )

    def _refuse_ambiguous(self, rows: pl.DataFrame) -> None:
        """Refuse ids like 1.010 beside 1010, which no key can join without the other rows."""
        others = other_readings(rows["id"])
        if not others.count():
            return
        keys = folded_ids(rows["id"])
        if (is_taken := others.is_in(keys.implode()).fill_null(False)).any():
            pair = rows.filter(is_taken)[0].vstack(rows.filter(keys == others.filter(is_taken)[0]))
            one, other, *_ = (self._places[part](n) for part, n in pair["part", "line"].rows())
            raise InputError(
                f"{one}: the unit's id has a mark of decimals or of thousands, and may be that at "
                f"{other}. Write each id in one way or, if they are different units', set "
                "`similar_ids: different`.",
                {"similar_ids": ["different"]},
            )


def _say_missing(ids: pl.Series) -> pl.Series:
    return (ids != "") & unquoted(ids).str.contains(f"(?i)^{_NO_ID}$")
