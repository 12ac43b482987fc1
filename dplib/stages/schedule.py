"""When an experiment on private data is trained again."""

from dplib.files import read_json
from dplib.results.service import Schedule
from dplib.workspace.paths import out


def read_schedule(name: str) -> Schedule | None:
    """An experiment's schedule. One on public data has none, and follows its data."""
    file = out("schedule") / f"{name}.json"
    return Schedule.model_validate(read_json(file)) if file.is_file() else None
