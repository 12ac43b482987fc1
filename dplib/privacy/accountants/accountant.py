"""All that Opacus's accountants need of their base class."""


class IAccountant:
    def __init__(self) -> None:
        self.history: list[tuple[float, float, int]] = []  # noise multiplier, sample rate, steps
