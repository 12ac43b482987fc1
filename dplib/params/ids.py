"""The keys that say what to do with ids that may not be one person's only id."""

from typing import Literal

from pydantic import Field

from dplib.params.fields import Settings

Similar = Literal["same", "different"] | None
Treatment = Literal["skip", "keep"] | None


class IdRules(Settings):
    """Without its key, each such id is refused.

    A key shows that some private row needed it, so a format leaves them out of a release.
    """

    similar_ids: Similar = Field(default=None, exclude=True)
    total_ids: Treatment = Field(default=None, exclude=True)
    missing_ids: Treatment = Field(default=None, exclude=True)
