"""A reader's unsaved edits. Each reader has at most one draft of a job, kept on the disk."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pandfog.editing.edits import Edit, Region
from pandfog.editing.packed_masks import PackedMasks
from pandfog.editing.relabelling import edited
from pandfog.editing.shapes import is_same_region
from pandfog.errors import EditError, StoreError
from pandfog.storage.files import write_whole
from pandfog_edge.jobs.job import digest
from pandfog_edge.jobs.versions import ResultVersion

MOST_EDITS, QUICK_UNDOS = 1000, 20


class DraftFile(BaseModel, frozen=True):
    """The edits, in order, and the number of the version that they start from."""

    format_version: Literal[1] = 1
    version: int
    edits: tuple[Edit, ...] = ()

    @classmethod
    def read(cls, path: Path) -> DraftFile | None:
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise StoreError(
                "The draft is damaged, or from a later release", "Discard it."
            ) from error


class Draft:
    """A draft with the masks that its edits give. It is not safe to share between threads."""

    def __init__(self, path: Path, base: ResultVersion, edits: tuple[Edit, ...]) -> None:
        self._path, self.base, self.edits = path, base, edits
        self._states = deque[PackedMasks](maxlen=QUICK_UNDOS + 1)

    @property
    def masks(self) -> PackedMasks:
        """The masks after all edits. They are replayed after a restart, or after many undos."""
        if not self._states:
            states = deque([self.base.masks], self._states.maxlen)
            for edit in self.edits:
                states.append(self._after(states[-1], edit))
            self._states.extend(states)
        return self._states[-1]

    @property
    def digest(self) -> str:
        """Tells these edits from any others. It is empty if there are none."""
        return digest(repr(self.edits))[:16] if self.edits else ""

    def add(self, edit: Edit) -> None:
        """Apply an edit, and have it on the disk before returning."""
        if len(self.edits) >= MOST_EDITS:
            raise EditError(f"A draft holds at most {MOST_EDITS:,} edits", "Save it, and go on.")
        masks = self._after(self.masks, edit)
        self._store((*self.edits, edit))
        self._states.append(masks)

    def undo(self) -> None:
        """Take back the last edit, if there is one."""
        self._store(self.edits[:-1])
        if self._states:
            self._states.pop()

    def moved_to(self, base: ResultVersion) -> Draft:
        """Return the draft with its edits applied to another version.

        An edit that no longer fits is left out. So is a click whose region has changed, since it
        would take what the reader has never seen.
        """
        moved, kept, before = Draft(self._path, base, ()), [], self.base.masks
        for edit in self.edits:
            with suppress(EditError):
                if not isinstance(edit, Region) or is_same_region(edit, before, moved.masks):
                    moved._states.append(moved._after(moved.masks, edit))
                    kept.append(edit)
            before = self._after(before, edit)
        moved._store(tuple(kept))
        return moved

    def _after(self, masks: PackedMasks, edit: Edit) -> PackedMasks:
        return edited(masks, edit, self.base.report.table(), self.base.volume)

    def _store(self, edits: tuple[Edit, ...]) -> None:
        if edits:
            self._path.parent.mkdir(exist_ok=True)
            content = DraftFile(version=self.base.number, edits=edits).model_dump_json()
            write_whole(self._path, content.encode())
        else:
            self._path.unlink(missing_ok=True)
        self.edits = edits
