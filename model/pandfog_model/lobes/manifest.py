"""A manifest of lobe masks: `source, patient, split, lobes` and an optional `image`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pandfog.errors import SettingsError, UnsuitableScanError
from pandfog.image.arrays import Bytes
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segments import LOBES
from pandfog.image.volume import Volume
from pandfog.scans import read_scan
from pandfog.scans.masks import read_mask
from pandfog_model.data.records import Entry, read_records, require_one_split_each

COLUMNS = ("source", "patient", "split", LOBES)


@dataclass(frozen=True)
class LobeRow(Entry):
    """A row of a lobe manifest. Where it has no scan, its `image` is the mask itself."""

    lobes: Path

    @property
    def has_scan(self) -> bool:
        return self.image != self.lobes

    def load(self) -> tuple[Volume, Bytes]:
        """Return the image, and the lobes on its voxels in axial order."""
        with self.named_in_errors():
            volume = read_scan(self.image)
            lobes = read_mask(self.lobes, volume, LOBES, range(len(FIVE_LOBES) + 1))
            if missing := [lobe.name for lobe in FIVE_LOBES if lobe.value not in lobes]:
                raise UnsuitableScanError(
                    f"{self.lobes.name} lacks the {missing[0].lower()} lobe",
                    "List only masks with all five lobes.",
                )
        return volume, lobes


def lists_lobes(path: Path) -> bool:
    """Return whether the file is a lobe manifest."""
    with suppress(SettingsError):
        return any("lesion" not in record.cells for record in read_records(path, [LOBES])[:1])
    return False


def read_lobe_rows(path: Path) -> list[LobeRow]:
    """Read a lobe manifest, and check its files and splits."""
    rows = []
    for record in read_records(path, COLUMNS):
        source, patient, lobes = record["source"], record["patient"], record.file(LOBES)
        if not (source and patient and lobes):
            raise SettingsError(
                f"{record.where}: a cell is empty", f"Give each of {', '.join(COLUMNS)}."
            )
        image = record.file("image") or lobes
        rows.append(LobeRow(record.where, source, patient, record.split, image, lobes))
    require_one_split_each(rows)
    return rows
