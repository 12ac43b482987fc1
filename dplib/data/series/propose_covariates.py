"""Propose covariates: the temperature and the holidays, in the data's columns or in side files."""

import re
from typing import Any

from dplib.data.proposal.draft import Draft, Line
from dplib.data.proposal.preview import Column
from dplib.data.series import side_files
from dplib.data.series.config import Covariates, SideFile
from dplib.data.series.side_files import HOLIDAY, Source, is_flag
from dplib.errors import InputError
from dplib.params.fields import Settings, fold, parse

_TEMPERATURE = re.compile(
    r"\b(air|out(side|door)?|ambient|au(ss|ß)en|luft|buiten)?temp([eé]ratu\w*|[cf])?\b"
    r"|\b(t2m|tavg|tmean|dry ?bulb)\b"
)
# The future of these is not known, or they only describe a temperature.
_NOT_WEATHER = re.compile(
    r"\b(in(door|side|ternal)?|innen|room|set ?(point)?|oil|water|supply|return|flow|body|cpu"
    r"|battery|meter|status|quality|flag|units?|id|time)\b"
)
_SECOND_CHOICE = re.compile(r"apparent|feels|dew|wet|soil|min|max|low|high")
# The whole words that the name of a shared covariate may consist of.
_OF_A_TEMPERATURE = re.compile(
    rf"{_TEMPERATURE.pattern}|air|out(side|door)?|ambient|mean|avg|average|deg(rees?)?|(deg)?[cfk]"
    r"|celsius|fahrenheit"
)
_OF_A_HOLIDAY = re.compile(rf"({HOLIDAY.pattern})(s|e|en)?|is|public|bank|school")
_MOST_LISTED = 30


class _Given(Settings):
    covariates: Covariates = ()


def by_name(columns: list[Column]) -> list[Column]:
    """The columns that are named like the outdoor temperature, or like a flag for holidays."""
    named = (c for c in columns if _TEMPERATURE.search(c.words) or HOLIDAY.search(c.words))
    return [each for each in named if not _NOT_WEATHER.search(each.words)]


def _chosen(named: list[Column]) -> list[Column]:
    """The plainest of the temperatures, which are much alike, and every flag."""
    flags = [each for each in named if HOLIDAY.search(each.words)]
    others = (each for each in named if each not in flags)
    return sorted(others, key=lambda each: bool(_SECOND_CHOICE.search(each.words)))[:1] + flags


def _can_be_read(column: Column) -> bool:
    return is_flag(column) if HOLIDAY.search(column.words) else column.is_number


def set_aside(draft: Draft, columns: list[Column], has_other_values: bool) -> list[Column]:
    """The columns that are no readings to forecast, since they are covariates or like them."""
    given = {fold(each) for each in _given(draft) if isinstance(each, str)}
    values = draft.given.get("values") or ()
    wanted = {fold(str(each)) for each in (values if isinstance(values, list) else [values])}
    named = [each for each in by_name(columns) if fold(each.name) not in wanted]
    rest = (each for each in columns if each not in named and fold(each.name) not in given)
    if not (has_other_values or any(each.is_measure for each in rest)):
        named = [each for each in named if HOLIDAY.search(each.words)]  # a thermometer's own file
    return [each for each in columns if each in named or fold(each.name) in given]


def set_aside_in_wide(draft: Draft, columns: list[Column]) -> list[Column]:
    """With a column for each unit, the covariates. Like columns go into `other_columns`."""
    given = {fold(each) for each in _given(draft) if isinstance(each, str)}
    named = [each for each in by_name(columns) if _can_be_read(each) and _names_no_meter(each)]
    chosen = () if "covariates" in draft.given else _chosen(named)
    return [each for each in columns if each in chosen or fold(each.name) in given]


def _names_no_meter(column: Column) -> bool:
    """A meter such as "Temp Office" or "Holiday Inn" would reach every other unit's rows."""
    words = column.words.replace("dry bulb", "drybulb").split()
    kinds = (_OF_A_TEMPERATURE, _OF_A_HOLIDAY)
    has_digits = any(map(str.isdigit, column.name))
    return not has_digits and any(all(map(kind.fullmatch, words)) for kind in kinds)


def propose(draft: Draft, aside: list[Column], may_be_ids: bool) -> None:
    """Set `covariates` from what was given and from the columns `aside`.

    Where the header `may_be_ids`, a name that a release would show has to be confirmed.
    """
    given = _given(draft)
    entries: list[Any] = []
    taken: list[str] = []
    for each in given:
        entry = each if isinstance(each, str) else _completed(each, taken)
        taken += [entry] if isinstance(entry, str) else entry.names
        entries.append(entry if isinstance(entry, str) else _as_keys(entry))
    has_chosen = "covariates" in draft.given and not any(isinstance(x, SideFile) for x in given)
    if has_chosen or any(isinstance(each, str) for each in given):
        aside = []
    # A side file has the future too, so it is preferred to a column of its kind.
    kinds = {bool(HOLIDAY.search(name)) for name in taken}
    aside = [each for each in aside if bool(HOLIDAY.search(each.words)) not in kinds]
    own = _chosen([each for each in aside if _can_be_read(each)])
    if entries or aside:
        reason = "known inputs; give their future too, to forecast with them"
        draft.dataset.pop("covariates", None)  # so that it follows `values`
        draft.dataset["covariates"] = Line([*(each.name for each in own), *entries], reason)
    # Whether a column holds numbers or flags is read from the first rows.
    if (own != _chosen(aside) or (own and may_be_ids)) and "covariates" not in draft.facts:
        draft.facts.append("covariates")


def _given(draft: Draft) -> tuple[str | SideFile, ...]:
    given = {"covariates": draft.given.get("covariates")}
    return parse(_Given, given, source="the options").covariates


def _as_keys(file: SideFile) -> dict[str, Any]:
    keys = file.model_dump(mode="json", exclude_defaults=True)
    return {key: keys[key] for key in SideFile.model_fields if key in keys}


def _completed(file: SideFile, taken: list[str]) -> SideFile:
    """A side file's keys, with its column of times and the columns that are worth reading."""
    if not file.path:
        return file  # which the data set's settings refuse
    seen = side_files.preview(Source(file, file.path))
    keys: dict[str, Any] = {}
    time = [each.name for each in seen.time]
    if not file.time and seen.has_header and time and all(time):
        keys["time"] = tuple(time) if time[1:] else time[0]
    if file.columns:
        return file.model_copy(update=keys)
    if seen.seems_a_list:
        lists = sum(name.startswith(file.name) for name in taken)
        return file.model_copy(
            update=keys | ({"name": f"{file.name}_{lists + 1}"} if lists else {})
        )
    usable = [each for each in seen.columns if each.is_measure or is_flag(each)]
    chosen = _chosen([*filter(_can_be_read, by_name(usable))]) or (usable if not usable[1:] else [])
    if not chosen:
        names = ", ".join(each.name for each in usable[:_MOST_LISTED]) or "none has numbers"
        raise InputError(
            f"{file.path}: no column is named like a temperature or a holiday. Name those to read "
            f"({names}), like --covariates '{{path: {file.path}, columns: [NAME]}}'"
        )
    return file.model_copy(update=keys | {"columns": tuple(each.name for each in chosen)})
