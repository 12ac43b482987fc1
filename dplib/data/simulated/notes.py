"""Simulate meter readers' notes, short and regular enough for a tiny model to learn."""

from collections.abc import Iterator

import numpy as np

_APPLIANCES = ("oven", "heater", "fridge", "boiler", "dryer", "kettle", "pump", "washer")
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# Each level's wordings, and the urgency that it calls for.
_LEVELS = {
    "high": (("high", "very high"), "high"),
    "faulty": (("faulty", "broken"), "high"),
    "normal": (("normal", "as usual"), "low"),
    "low": (("low", "very low"), "low"),
}
_TEMPLATES = (
    "the {appliance} was {level} on {day}.",
    "the {appliance} read {level} on {day}.",
    "{appliance} use was {level} last {day}.",
    "on {day} the {appliance} was {level}.",
)
_TEMPLATE_SHARES = (0.55, 0.2, 0.15, 0.1)
_USUAL_WORDING, _MISLABELLED = 0.8, 0.03


def simulate_notes(
    authors: int, seed: int, prefix: str = "A"
) -> Iterator[tuple[str, str, str, str]]:
    """Yield (author, facts, note, urgency), one to three for each author. No cell has a comma."""
    rng = np.random.default_rng([seed, 3])
    for author in range(1, authors + 1):
        template = rng.choice(_TEMPLATES, p=_TEMPLATE_SHARES)  # an author keeps to one habit
        for _ in range(rng.integers(1, 4)):
            appliance, level, day = (rng.choice(each) for each in (_APPLIANCES, [*_LEVELS], _DAYS))
            (usual, other), urgency = _LEVELS[level]
            wording = usual if rng.random() < _USUAL_WORDING else other
            if rng.random() < _MISLABELLED:
                urgency = "low" if urgency == "high" else "high"
            note = template.format(appliance=appliance, level=wording, day=day)
            yield f"{prefix}{author:04}", f"{appliance}; {level}; {day}", note, urgency
