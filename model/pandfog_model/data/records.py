"""What all manifests share: a CSV as spreadsheets save it, whose rows are images of patients, split by patient."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path, PureWindowsPath

from pandfog.errors import ScanError, SettingsError
from pandfog.storage.ownership import write_output

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Record:
    """One row as text. A cell that is not there reads as empty."""

    manifest: Path
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    @property
    def where(self) -> str:
        return f"{self.manifest}, line {self.line}"

    @property
    def split(self) -> str:
        if (split := self["split"].lower()) not in SPLITS:
            raise SettingsError(
                f"{self.where}: the split is '{self['split']}'", f"Use one of {', '.join(SPLITS)}."
            )
        return split

    def file(self, column: str) -> Path | None:
        if not self[column]:
            return None
        if not (path := self.manifest.parent / PureWindowsPath(self[column]).as_posix()).exists():
            raise SettingsError(
                f"{self.where}: {path} does not exist",
                "Give paths relative to the manifest's folder.",
            )
        return path


@dataclass(frozen=True)
class Entry:
    where: str
    site: str
    patient: str
    split: str
    image: Path

    @property
    def person(self) -> tuple[str, str]:
        return self.site.casefold(), self.patient.casefold()

    def cells(self) -> dict[str, str]:
        """For a manifest in any folder."""
        values = {column: value for column, value in asdict(self).items() if column != "where"}
        return {
            column: str(v.absolute()) if isinstance(v, Path) else v or ""
            for column, v in values.items()
        }

    @contextmanager
    def named_in_errors(self, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except but:
            raise
        except ScanError as error:
            raise SettingsError(f"{self.where}: {error.cause}", error.fix) from error


def read_records(path: Path, columns: Sequence[str]) -> list[Record]:
    if path.is_dir():
        raise SettingsError(
            f"{path} is a folder, not a manifest",
            "`pandfog manifest` makes one from a public collection.",
        )
    if not path.exists():
        raise SettingsError(f"The manifest {path} does not exist", "Check the path.")
    fix = f"Save it as UTF-8 CSV with the columns {', '.join(columns)}."
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        # Spreadsheets separate by semicolon or tab in some locales, and may put a title above the header.
        for delimiter in ",;\t":
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            table = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            for index, (_, cells) in enumerate(table):
                if set(columns) <= set(names := [cell.lower() for cell in cells]):
                    below = table[index + 1 :]
                    return [
                        Record(path, n, dict(zip(names, row, strict=False)))
                        for n, row in below
                        if any(row)
                    ]
    except (OSError, UnicodeError, csv.Error) as error:
        raise SettingsError(f"The manifest {path} can't be read ({error})", fix) from error
    raise SettingsError(
        f"{path} has no header row with all of the manifest's columns",
        f"{fix} CT and X-rays have different columns, and the recipe or the model says which are wanted.",
    )


def write_records(path: Path, records: Iterable[Mapping[str, str]], columns: Iterable[str]) -> None:
    """A table with no record of its hash counts as ours if it is how this one begins, as in a run that goes on."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows(records)
    content = text.getvalue().encode()
    write_output(path, content, lambda earlier: content.startswith(earlier.read_bytes()))


def require_one_split_each(rows: Iterable[Entry]) -> None:
    first: dict[tuple[str, str], Entry] = {}
    for row in rows:
        if (other := first.setdefault(row.person, row)).split != row.split:
            raise SettingsError(
                f"{row.where}: patient {row.patient} is in both {other.split} and {row.split}",
                "Keep all scans of a patient in one split.",
            )


def rows_of[E: Entry](split: str, rows: Sequence[E], path: Path) -> list[E]:
    if chosen := [row for row in rows if row.split == split]:
        return chosen
    raise SettingsError(
        f"{path} has no rows in the split '{split}'", "Add some, or name another split."
    )
