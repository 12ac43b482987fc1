"""The one exception that dplib raises for a mistake that its user can mend."""


class InputError(ValueError):
    """Bad settings, data or model. The message names the cause and the remedy.

    It reaches logs and trackers, so it never quotes a record's values or a unit's id.
    """
