"""Codes that stand for patients, made with a key that the user keeps."""

import hmac
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

from pandfog.errors import SettingsError
from pandfog.image.patient import Patient

SHORTEST_KEY, LONGEST_KEY = 16, 4096
CODE_LENGTH = 16


@dataclass(frozen=True)
class Pseudonyms:
    """Gives each patient the same code whenever the key is the same."""

    key: bytes = field(repr=False)

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """Read the key from a text file. A missing file is an error: a new key gives new codes."""
        fix = f"Give a text file of at least {SHORTEST_KEY} random characters, and keep it secret."
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                key = file.read(LONGEST_KEY).strip()
        except (OSError, UnicodeError) as error:
            raise SettingsError(f"The pseudonym key {path} can't be read ({error})", fix) from error
        if len(key) < SHORTEST_KEY:
            raise SettingsError(f"The pseudonym key {path} is too short", fix)
        return cls(key.encode())

    @property
    def key_id(self) -> str:
        """Tells one key from another, and reveals nothing of it."""
        return self._code("key")

    def code_of(self, patient: Patient) -> str:
        """Return a patient's code, or an empty string for a scan that has no patient id."""
        return self._code(patient.canonical()) if patient.patient_id else ""

    def _code(self, text: str) -> str:
        return hmac.new(self.key, text.encode(), "sha256").hexdigest()[:CODE_LENGTH]
