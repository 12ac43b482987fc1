"""Propose a data set of readings: its layout and rhythm from the first rows, its size from all."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from dplib.data.proposal.draft import Claim, Draft, Line, Proposer
from dplib.data.proposal.preview import Column
from dplib.data.proposal.roles import last_label
from dplib.data.proposal.units import find_unit, warn_of_no_unit
from dplib.data.proposal.votes import SchemaVotes
from dplib.data.quality import quality_warnings
from dplib.data.series import guesses, meaning, propose_covariates
from dplib.data.series.config import SeriesDataset, steps_per_period
from dplib.data.series.conflicts import MixedRowsError
from dplib.data.series.grid import longest_bridged
from dplib.data.series.header import DAY, SeriesSpec
from dplib.data.series.ingest import scan_series
from dplib.errors import InputError
from dplib.params.fields import fold, format_duration, parse_duration

_STAMPS = ("timestamp", "time stamp", "datetime", "date time")
_MINUTES = (timedelta(minutes=each) for each in range(1, 1441))

# The first of each is the default. A length is the least number of periods that a series has.
CHOICES = {
    "frequency": [
        "1h",
        *(format_duration(x) for x in _MINUTES if guesses.HOUR % x and not DAY % x),
    ],
    "cumulative": ["no", "yes"],
    "negative": ["no", "yes"],
    "length": ["10", "8", "6", "4", "3", "1.75"],
}


class SeriesLength(NamedTuple):
    """The draft's `details`: about how many steps a series has, into which windows must fit."""

    steps: int
    is_voted: bool = False


class SeriesProposer(Proposer):
    dataset_name = "readings"

    def claim_columns(self, draft: Draft, columns: list[Column]) -> Claim:
        if draft.given.keys() & {"time", "covariates"} or guesses.hour_columns(columns):
            return Claim(3, "the file has readings over time")
        has_label = "label" in draft.given or any(each.is_named_as_label for each in columns)
        if any(each.is_measure for each in columns) and not has_label:
            if time := guesses.time_columns(columns):
                if guesses.is_regular(columns, time) or not last_label(columns):
                    return Claim(1, "the file has times and numbers")
            elif any(each.words in _STAMPS for each in columns):
                return Claim(1, "a column is named for times")
        return Claim(-1, "nothing shows readings over time")

    def propose(self, draft: Draft) -> None:
        if not (first := draft.first_rows).has_header:
            raise InputError(
                f"{draft.path}: has no header. Add a first row that names the columns."
            )
        parting = ""
        while True:
            before = dict(draft.dataset), [*draft.facts], [*draft.warnings]
            columns = meaning.chosen_columns(draft)
            try:
                _propose(draft, columns, parting)
                break
            except MixedRowsError as error:
                mixed = error
            are_meters = not parting and meaning.nests_in_unit(draft, columns, mixed.meter)
            # The other rows may have misled the guesses, so only the user's answers are kept.
            answers = {key: line for key, line in draft.dataset.items() if key in draft.given}
            draft.dataset, draft.facts, draft.warnings = before
            draft.dataset |= answers
            if are_meters:
                parting = mixed.meter
            else:
                meaning.ask_which_rows(draft, mixed)
        if first.is_keyed and "values" in draft.dataset:  # one record may have brought a name
            draft.doubt("values")
        if first.is_keyed and draft.get("covariates"):
            draft.doubt("covariates")

    def side_files(self, draft: Draft) -> list[dict[str, Any]]:
        return [each for each in draft.get("covariates") or () if isinstance(each, dict)]


PROPOSER = SeriesProposer()


def _propose(draft: Draft, columns: list[Column], parting: str) -> None:
    time = guesses.find_time(draft, columns)
    guesses.set_time_marks(draft, time)
    hours = guesses.hour_columns(columns)
    spare = [each for at, each in enumerate(columns) if at not in hours and each not in time]
    unit, meter, values = None, None, [columns[at] for at in hours]
    is_by_file = str(draft.get("layout")).lower() in meaning.BY_FILE
    if not (hours or is_by_file) and guesses.is_wide_file(draft, spare, time):
        chosen = [*map(fold, draft.where)]
        known = propose_covariates.set_aside_in_wide(draft, spare)
        meters = [each for each in spare if fold(each.name) not in chosen and each not in known]
        values = guesses.propose_wide(draft, meters)
    else:
        if is_by_file:
            _name_the_files(draft)
        else:
            unit = find_unit(draft, spare, [c for c in spare if guesses.may_be_unit(c, time)])
        meter = meaning.find_meter(draft, spare, unit, parting)
        spare = [each for each in spare if each is not meter]
        rest = [each for each in spare if each is not unit]
        known = propose_covariates.set_aside(draft, rest, has_other_values=bool(hours))
        if hours:
            draft.guess("values", ["value"], "a row holds a day, so this only names the channel")
        else:
            values = guesses.find_values(draft, [each for each in rest if each not in known], unit)
    propose_covariates.propose(draft, known, may_be_ids=unit is None)
    spare = [each for each in spare if each not in known]
    series = unit
    if meter:
        series = Column(meter.name, unit.cells + "\n" + meter.cells) if unit else meter
    gap = guesses.set_frequency(draft, time, series, by_day=bool(hours))
    others = [each for each in spare if not (each is unit or each.is_typed)]
    is_stated = meaning.set_aggregate(draft, values, others) or "aggregate" in draft.given
    if draft.get("layout") != guesses.WIDE:
        meaning.read_time_marks(draft, others)
    by_name: dict[str, Line] = {
        key: draft.dataset[key] for key in ("aggregate", "time_marks") if key in draft.dataset
    }
    if (
        not hours
        and values
        and all(guesses.only_rises(draft, each, time, series) for each in values[:5])
    ):
        draft.fact("cumulative", True, "the first readings only rise, as a meter's register does")
        _suit_a_register(draft)
    # These two are sound only once the whole period, and the interval, are known.
    later = {key: draft.dataset.pop(key) for key in draft.dataset.keys() & {"span", "split"}}
    figures = draft.trial()
    meaning.refuse_unlike_rows(draft, others)
    if meter:
        meaning.refuse_unlike_meters(draft, others, unit, meter)
    guesses.refuse_early_midnights(draft, time, series)
    if not (hours or draft.get("cumulative")):
        # Power and energy are the same numbers in a step that has one reading.
        doubts_power = not is_stated and gap != parse_duration(draft.get("frequency"))
        if 2 * figures["late_starts"] > figures["units"]:
            marks = draft.get("time_marks")
            meaning.ask_what_is_meant(draft, time, doubts_power)
            figures = figures if marks == draft.get("time_marks") else draft.trial()
        elif doubts_power:
            draft.warnings.append(
                "The file names no unit of measure. `aggregate` should be sum for energy and mean "
                "for power. Check `typical_day` in `dplib inspect`."
            )
    draft.dataset |= later
    if draft.payer and draft.get("unit") and figures["units"] > 1:
        if "cumulative" in draft.facts:  # undone until the vote, with all that followed from it
            draft.paid_fact("cumulative", None, "")
            draft.dataset |= by_name
        guesses.trust_the_header(
            draft, [each for each in columns if each is not unit], time, bool(hours)
        )
        if draft.get("layout") == guesses.WIDE and len({*map(meaning.is_level, values)}) > 1:
            draft.doubt("aggregate")  # one meter's name may have set it
    _size(draft, figures, guesses.interval_of_columns(len(hours)) if hours else gap)


def _name_the_files(draft: Draft) -> None:
    draft.choose("layout", "There is no such layout.", meaning.BY_FILE)
    if fold(str(draft.given.get("unit"))) == "none":  # which says that no column has the ids
        draft.given.pop("unit", None)
    draft.guess("unit", "home", "a word for who is protected: the owner of one file or folder")
    draft.warnings.append(
        "Each name of a file or folder is one unit's id. A home that has files under two names is "
        "not protected as stated: give each home one folder, and set `layout: folder-per-unit`."
    )


def _size(draft: Draft, figures: dict[str, Any], interval: timedelta | None) -> None:
    if figures["conflicts"] and not (draft.get("timezone") or figures["offset_times"]):
        draft.warnings.append(
            "Some times have several differing readings, which are averaged. If that is the hour "
            "that the clock repeats in autumn, name its zone, like `timezone: Europe/London`."
        )
    draft.warnings += [f"In the whole data, {doubt}." for doubt in quality_warnings(figures)]
    # A fault is rare, and a home with solar panels exports every sunny day.
    if 200 * figures["negatives"] > figures["readings"]:
        draft.fact("negative", "keep", "many readings are below zero, as exports to the grid are")
    frequency = parse_duration(draft.get("frequency"))
    if figures["units"] == 1 and draft.get("unit"):
        draft.warnings.append(f"{draft.get('unit')!r} has a single id, with nobody to hide among.")
        del draft.dataset["unit"]
        if draft.get("layout") in meaning.BY_FILE:
            del draft.dataset["layout"]
        if draft.get("meter"):
            draft.paid_fact("meter", None, "")
            draft.trial()  # a single series has no meters, so they must not share a time
    elif figures["added_meters"]:
        draft.warnings.append(
            f"Some units have several meters in {draft.get('meter')!r}, which are added up. Leave "
            "out any meter that measures exports, another fuel or a part of another meter's load."
        )
    if not draft.get("unit") and (draft.get("span") or not draft.get("public")):
        _protect_a_span(draft, min(interval or frequency, frequency))
        if figures["interpolated_series"]:
            usual = (figures["rows"] * frequency / figures["readings"]) // timedelta(microseconds=1)
            longest = timedelta(microseconds=longest_bridged(usual)) // guesses.HOUR * guesses.HOUR
            draft.fact(
                "interpolate", format_duration(longest), "the register's times are irregular"
            )
        _set_length(draft, _cut(draft, figures, frequency, with_start=True))
        draft.trial()  # a span needs more of the spelling declared
    elif draft.get("unit"):
        _set_length(draft, figures["rows"] // figures["units"])
        if draft.payer:
            _vote(draft)
        else:
            draft.size(figures["units"], "units")
    else:
        warn_of_no_unit(draft, "window of time")
        draft.warnings[-1] += " A reading lies in many windows, so it is hardly protected at all."
        _set_length(draft, _cut(draft, figures, frequency))
        draft.size(figures["rows"], "steps, and so of windows")


def _vote(draft: Draft) -> None:
    """Put the units' votes in place of what was read from the first rows."""
    dataset = draft.settings()
    assert isinstance(dataset, SeriesDataset)
    with scan_series(dataset.path, SeriesSpec(dataset.format)) as scan:
        # A unit has one vote, which the meter with the most rows casts.
        voters = (max(meters, key=lambda meter: len(meter.times)) for meters in scan.readings())
        ballots = [_answers(meter.times, meter.channels) for meter in voters]
    votes = SchemaVotes(draft, len(ballots))
    for question, choices in CHOICES.items():
        votes.ask_choice(question, choices, [each.get(question) for each in ballots])
    outcomes: dict[str, tuple[float, Callable[[str], Any], str]] = {
        "frequency": (0.5, str, "readings are resampled to this"),
        "cumulative": (0.5, {"yes": True}.get, "the readings only rise, as a register's do"),
        "negative": (0.05, {"yes": "keep"}.get, "many units export, and read below zero"),
    }
    for key, (share, value_of, reason) in outcomes.items():
        if key not in draft.given:
            answer, is_voted = votes.choice(key, share)
            draft.paid_fact(key, is_voted and value_of(answer), reason)
            if not is_voted and value_of(answer):
                draft.fact(key, value_of(answer), reason)
    _suit_a_register(draft)
    frequency, (periods, is_voted) = parse_duration(draft.get("frequency")), votes.choice("length")
    draft.details = SeriesLength(int(float(periods) * steps_per_period(frequency)), is_voted)
    votes.settle_population("units")
    draft.check()


def _suit_a_register(draft: Draft) -> None:
    if draft.get("cumulative"):
        draft.guess("aggregate", "sum", "of what was used between readings")
        if draft.get("time_marks"):
            draft.guess("time_marks", "start", "a register is read at an instant")


def _protect_a_span(draft: Draft, interval: timedelta) -> None:
    """Protect a span of time. With no units to count, the deltas are fixed."""
    draft.guess("span", "1d", "what is protected: the readings of any time of this length")
    draft.fact("interval", format_duration(interval), "the time between readings")
    if draft.get("cumulative"):
        draft.guess("negative", "keep", "masking a fall would tie days to each other")
    if not draft.get("public"):
        budget = {"epsilon": 10, "delta": 1e-5}
        draft.guess("budget", budget, "for all runs together; agree it with the data's owner")
    draft.experiment["privacy"] = Line({"epsilon": 3, "delta": 1e-6}, "for each training")
    draft.warnings.append(
        "No column names people, so this is a single series, and the guarantee is for the readings "
        "of any one `span`. It does not hide habits that recur, or whose series this is. If the "
        "file has several people's readings, name their column in `unit`."
    )


def _cut(
    draft: Draft, figures: dict[str, Any], frequency: timedelta, with_start: bool = False
) -> int:
    """Hold out the end of a single series, and return about how many steps that is."""
    start, end = (datetime.fromisoformat(figures[key]) for key in ("start", "end"))
    first, cut = start.date(), (end - (end - start) / 5).date()
    if end - start > 365 * DAY:
        first, cut = first.replace(day=1), cut.replace(day=1)
    dates = {"train_start": first.isoformat()} if with_start else {}
    dates["train_end"] = cut.isoformat()
    held_out = (end - datetime.combine(cut, datetime.min.time())) // frequency
    period = steps_per_period(frequency)
    # A few days have room for a window on each side only if more than a fifth is held out.
    if (
        held_out
        < (least := 3 * period // 2 + 1)
        <= (end - start) // frequency - 5 * period // 4 - 1
    ):
        held_out, dates["train_end"] = least, (end - least * frequency).isoformat()
    if with_start and isinstance(own := draft.given.get("split"), dict) and dates.keys() - own:
        dates |= draft.given.pop("split")  # the date that it lacks is read from the data
    draft.fact("split", dates, "the last fifth, or at least one window, is held out")
    return held_out


def _set_length(draft: Draft, steps: int) -> None:
    draft.details = SeriesLength(steps)
    if 2 * steps <= 3 * steps_per_period(parse_duration(draft.get("frequency"))):
        raise InputError(
            f"{draft.path}: the series are too short to learn from. Each unit needs two days of "
            "readings, or two weeks of daily ones, and a single series one and a half times that."
        )


def _answers(times: np.ndarray, values: np.ndarray) -> dict[str, str]:
    """One unit's votes, from its own sorted microseconds and its (channels, times) values."""
    seconds = np.diff(np.unique(times)) // 1_000_000
    if not seconds.any():
        return {}
    # To the minute, where a meter's clock may drift.
    gaps, counts = np.unique(
        np.where(seconds < 240, seconds, (seconds + 30) // 60 * 60), return_counts=True
    )
    gap = timedelta(seconds=max(int(gaps[counts.argmax()]), 1))
    is_irregular = 4 * counts.max() < counts.sum()
    frequency = guesses.frequency_for(guesses.HOUR if is_irregular else gap)
    period = steps_per_period(parse_duration(frequency)) * parse_duration(frequency)
    periods = (timedelta(seconds=int(seconds.sum())) + gap) / period
    changes = np.diff(values)
    rises = ((changes > 0).sum(1) > 5 + 50 * (changes < 0).sum(1)).all()
    return {
        "frequency": frequency if frequency in CHOICES["frequency"] else "1h",
        "cumulative": "yes" if rises else "no",
        # A fault is rare, and a home with solar panels exports every sunny day.
        "negative": "yes" if (values < 0).mean() > 0.02 else "no",
        "length": next((each for each in CHOICES["length"] if periods >= float(each)), "1.75"),
    }
