"""The forecasting experiment that `dplib init` proposes for a user's own readings."""

from dplib.data.proposal.draft import Draft, Line
from dplib.data.series.config import steps_per_period
from dplib.data.series.propose import SeriesLength
from dplib.params.fields import format_duration, parse_duration
from dplib.workloads.diffusion import pretrained_files

_MANY_UNITS = 100  # from which training clearly beats the untrained model
_STEPS_A_MINUTE, _BLENDED_STEPS_A_MINUTE = 1_000_000, 220_000  # that one core forecasts
_MOST_MINUTES = 10  # of forecasting on every run, for it to be proposed


def suits(draft: Draft) -> bool:
    return True


def propose(draft: Draft) -> None:
    draft.experiment["workload"] = Line("diffusion", "forecasts, and fills gaps")
    _fit_windows(draft, draft.details)
    _propose_blend(draft)
    _propose_forecasts(draft)
    if not draft.get("span") and float(draft.get("population")) < _MANY_UNITS:
        draft.warnings.append(
            "With so few units, noise outweighs most of what they could teach. Expect little "
            "more than the pre-trained start gives, which follows each unit's own recent days."
        )


def _propose_blend(draft: Draft) -> None:
    """Blend where that can be done, and otherwise say what is missing."""
    if name := pretrained_files.available_default():
        line = Line(name, "averages forecasts with this pretrained model's, at no cost in privacy")
    else:
        name = pretrained_files.default_name() or pretrained_files.DEFAULT
        needs = "its weights, from the Hugging Face hub"
        if not pretrained_files.is_installed():
            needs = pretrained_files.EXTRA
        line = Line("none", f"{name} improves forecasts, and needs {needs}")
    draft.experiment["blend"] = line


def _propose_forecasts(draft: Draft) -> None:
    """Have each run forecast from the data set's own files, unless that would take long."""
    units = 1 if draft.get("span") else int(float(draft.get("population")))
    is_blended = draft.experiment["blend"].value != "none"
    speed = _BLENDED_STEPS_A_MINUTE if is_blended else _STEPS_A_MINUTE
    minutes = units * steps_per_period(parse_duration(draft.get("frequency"))) / speed
    if minutes <= _MOST_MINUTES:
        line = Line(True, "each run forecasts past the data's end, into out/predict/")
    else:
        line = Line(False, f"true forecasts on each run, in about {minutes:.0f} minutes")
    draft.experiment["predict"] = line


def _fit_windows(draft: Draft, length: SeriesLength) -> None:
    """A window of the default 7 periods and 1 must fit in a series, with room to move."""
    steps, frequency = length.steps, parse_duration(draft.get("frequency"))
    period = steps_per_period(frequency)
    if steps >= 10 * period:
        return
    periods = max(3 * steps // (4 * period) - 1, 1)
    horizon = period if steps >= 3 * period else max(period // 4, 1)
    durations = {"context": periods * period * frequency, "horizon": horizon * frequency}
    windows = {key: format_duration(each) for key, each in durations.items()}
    draft.experiment["windows"] = Line(windows, "shorter than usual, to fit in your series")
    if not length.is_voted:
        draft.facts.append("windows")
