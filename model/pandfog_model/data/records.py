"""CSV reading and writing for all manifests. Each row is an image of one patient."""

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
    """One row of a manifest, as text. A missing cell reads as an empty string."""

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
        split = self["split"].lower()
        if split not in SPLITS:
            raise SettingsError(
                f"{self.where}: the split is '{self['split']}'", f"Use one of {', '.join(SPLITS)}."
            )
        return split

    def file(self, column: str) -> Path | None:
        """Return the path in a column, or None if the cell is empty. The file must exist."""
        if not self[column]:
            return None
        path = self.manifest.parent / PureWindowsPath(self[column]).as_posix()
        if not path.exists():
            raise SettingsError(
                f"{self.where}: {path} does not exist",
                "Give paths relative to the manifest's folder.",
            )
        return path


@dataclass(frozen=True)
class Entry:
    """The fields that CT and X-ray rows share. `where` locates the row in error messages."""

    where: str
    site: str
    patient: str
    split: str
    image: Path

    @property
    def person(self) -> tuple[str, str]:
        """The site and the patient, in a form that ignores case."""
        return self.site.casefold(), self.patient.casefold()

    def cells(self) -> dict[str, str]:
        """Return the row as text, with absolute paths so that it is valid in any folder."""
        values = {column: value for column, value in asdict(self).items() if column != "where"}
        return {
            column: str(v.absolute()) if isinstance(v, Path) else v or ""
            for column, v in values.items()
        }

    @contextmanager
    def named_in_errors(self, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """Turn a `ScanError` into a `SettingsError` that names this row.

        Errors of the type `but` pass through unchanged.
        """
        try:
            yield
        except but:
            raise
        except ScanError as error:
            raise SettingsError(f"{self.where}: {error.cause}", error.fix) from error


def read_records(path: Path, columns: Sequence[str]) -> list[Record]:
    """Read the non-empty rows of a CSV file, as a spreadsheet might have saved it.

    Raises:
        SettingsError: If the file can't be read, or has no header row with all of `columns`.
    """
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
        # Spreadsheets separate by semicolon or tab in some locales, and may put a title above the
        # header.
        for delimiter in ",;\t":
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            table = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            for index, (_, cells) in enumerate(table):
                names = [cell.lower() for cell in cells]
                if set(columns) <= set(names):
                    return [
                        Record(path, n, dict(zip(names, row, strict=False)))
                        for n, row in table[index + 1 :]
                        if any(row)
                    ]
    except (OSError, UnicodeError, csv.Error) as error:
        raise SettingsError(f"The manifest {path} can't be read ({error})", fix) from error
    raise SettingsError(
        f"{path} has no header row with all of the manifest's columns",
        f"{fix} CT and X-rays have different columns, "
        "and the recipe or the model says which are wanted.",
    )


def write_records(path: Path, records: Iterable[Mapping[str, str]], columns: Iterable[str]) -> None:
    """Write a CSV file, without overwriting one that this program did not write.

    An existing file with no recorded hash may be replaced if the new content begins with it, as
    happens when a run is resumed.
    """
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows(records)
    content = text.getvalue().encode()
    write_output(path, content, lambda earlier: content.startswith(earlier.read_bytes()))


def require_one_split_each(rows: Iterable[Entry]) -> None:
    """Raise a `SettingsError` if any patient has rows in more than one split."""
    first: dict[tuple[str, str], Entry] = {}
    for row in rows:
        other = first.setdefault(row.person, row)
        if other.split != row.split:
            raise SettingsError(
                f"{row.where}: patient {row.patient} is in both {other.split} and {row.split}",
                "Keep all scans of a patient in one split.",
            )


def train_and_val_rows[E: Entry](rows: Sequence[E], path: Path) -> tuple[list[E], list[E]]:
    """Return the `train` rows, which must exist, and the `val` rows, which need not."""
    return rows_of("train", rows, path), [row for row in rows if row.split == "val"]


def rows_of[E: Entry](split: str, rows: Sequence[E], path: Path) -> list[E]:
    """Return the rows of one split, or raise a `SettingsError` if it has none."""
    if chosen := [row for row in rows if row.split == split]:
        return chosen
    raise SettingsError(
        f"{path} has no rows in the split '{split}'", "Add some, or name another split."
    )
