"""A manifest of radiographs: `image, label, source, patient, split` and an optional `site`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pandfog.errors import SettingsError
from pandfog.image.arrays import Bytes
from pandfog.xray.classifier import CLASSES
from pandfog.xray.radiograph import read_radiograph
from pandfog_model.data.records import Entry, read_records, require_one_split_each

COLUMNS = ("image", "label", "source", "patient", "split")
SPELLINGS = {"covid-19": "covid", "covid19": "covid", "covid 19": "covid"}


@dataclass(frozen=True)
class RadiographRow(Entry):
    """A row of an X-ray manifest."""

    label: str
    source: str
    """The collection or the hospital that made the image."""

    def load(self, side: int) -> Bytes:
        with self.named_in_errors():
            return read_radiograph(self.image, side).grey


def lists_radiographs(path: Path) -> bool:
    """Return whether the file is an X-ray manifest rather than a CT one."""
    with suppress(SettingsError):
        return any(
            "lesion" not in record.cells for record in read_records(path, ("image", "label"))[:1]
        )
    return False


def read_radiographs(path: Path) -> list[RadiographRow]:
    """Read an X-ray manifest, and check its labels, files and splits."""
    rows = []
    for record in read_records(path, COLUMNS):
        label, source, image = record["label"].lower(), record["source"], record.file("image")
        if not (label and source and record["patient"] and image):
            raise SettingsError(
                f"{record.where}: a cell is empty", f"Give each of {', '.join(COLUMNS)}."
            )
        label = SPELLINGS.get(label, label)
        if label not in CLASSES:
            raise SettingsError(
                f"{record.where}: the label is '{label}'", f"Use one of {', '.join(CLASSES)}."
            )
        rows.append(
            RadiographRow(
                record.where, record["site"], record["patient"], record.split, image, label, source
            )
        )
    require_one_split_each(rows)
    return rows
