"""Whether a reader has approved a result, and who corrected it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

ReviewState = Literal["unreviewed", "approved", "rejected"]


class Review(BaseModel, frozen=True):
    """`review` in `report.json`.

    Attributes:
        state: the reader's decision.
        by: the account that made it, or None if there is none yet.
        at: when it was made.
        comment: what the reader wrote.
        corrected_by: the accounts whose corrections the masks hold.
    """

    state: ReviewState = "unreviewed"
    by: str | None = None
    at: datetime | None = None
    comment: str = ""
    corrected_by: tuple[str, ...] = ()

    @property
    def holds_work(self) -> bool:
        """Whether a reader has decided on the result, or corrected it."""
        return self.state != "unreviewed" or bool(self.corrected_by)

    def sentences(self) -> list[str]:
        """What every form of the report says about it. An untouched result needs nothing said."""
        said = [f"Corrected by {', '.join(self.corrected_by)}."] if self.corrected_by else []
        if self.at:
            said.append(f"{self.state.capitalize()} by {self.by} on {self.at:%Y-%m-%d %H:%M %Z}.")
        return [*said, f"Comment: {self.comment}"] if self.comment else said
