"""What the commands that measure scans share: where results go, and how each is announced."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import typer

from pandfog.errors import OutputError, PandfogError, one_line
from pandfog.results import folder as files
from pandfog.results.batch import (
    SUMMARY,
    Outcome,
    claim_folders,
    claim_summary,
    earlier_report,
    number_folders,
    other_results,
    require_one_key,
    write_summary,
)
from pandfog.results.contact_sheet import CONTACT_SHEET, is_contact_sheet, write_contact_sheet
from pandfog.results.wording import involvement
from pandfog.scans import require_exists
from pandfog.scans.members import export_root, fingerprint
from pandfog.storage.ownership import require_replaceable, require_writable


class Destination:
    """The output folder of a command, and the outcome of each scan that is written there.

    A single scan is written into `out`. Several scans get a subfolder each, and a summary and a
    contact sheet when the `with` block ends. The command then exits with status 1 if any scan was
    refused. For scans that are no files, the caller chooses the `folders`.
    """

    def __init__(
        self,
        scans: Sequence[str],
        out: Path,
        *,
        deidentify: bool = False,
        key_id: str = "",
        folders: Sequence[Path] = (),
    ) -> None:
        self._out = out.expanduser()
        self.is_batch = folders[0] != self._out if folders else len(scans) > 1
        self._deidentify = deidentify
        self._outcomes: dict[int, Outcome] = {}
        require_writable(self._out)
        self._replaced = None if self.is_batch else earlier_report(self._out)
        if self.is_batch:
            require_one_key(self._out, key_id)
            claim_summary(self._out)
            require_replaceable([self._out / CONTACT_SHEET], is_contact_sheet)
        if folders:
            self.folders = list(folders)
            return
        self.fingerprints = [_fingerprint(scan) for scan in scans] if self.is_batch else [""]
        if not self.is_batch:
            self.folders = [self._out]
        elif deidentify:
            self.folders = number_folders(self._out, self.fingerprints)
        else:
            names = (export_root(Path(scan)).resolve().name for scan in scans)
            self.folders = claim_folders(self._out, zip(names, self.fingerprints, strict=True))
        self.protect(scans)

    def protect(self, inputs: Iterable[str]) -> None:
        """Raise an `OutputError` if a result would overwrite one of these inputs."""
        folders = {folder.resolve() for folder in self.folders}
        for path in (Path(name).expanduser().resolve() for name in inputs):
            if path.parent in folders and path.name in files.file_names(path.parent):
                raise OutputError(f"The result would overwrite {path}", "Choose another folder.")

    def record(
        self,
        index: int,
        outcome: Outcome,
        *,
        shown_as: str | None = None,
        error: str | None = None,
        remark: str = "",
    ) -> None:
        """Keep the outcome of the scan at `index`, and print it.

        `shown_as` and `error` replace the scan's name and error on the terminal. They are needed
        when the stored outcome is de-identified.
        """
        self._outcomes[index] = outcome
        scan = one_line(shown_as or outcome.scan)
        if report := outcome.report:
            right, left = (involvement(lung) for lung in (report.lungs.right, report.lungs.left))
            figures = f"{report.severity.headline}. Right {right}, left {left}."
            if fluid_ml := round(report.lungs.total.effusion_ml or 0):
                figures += f" Effusion {fluid_ml} ml."
            figures += f" {score}.{remark}" if (score := report.severity.score_line) else remark
            print(one_line(f"{scan}: {figures} See {outcome.folder / files.PAGE}"), flush=True)
            for note in (report.severity.withheld, report.source.choice, *report.warnings):
                if note:
                    print(f"  {note}")
            old, new = (self._replaced or report).source, report.source
            if old.pseudonym_key == new.pseudonym_key and old.identity.conflicts_with(new.identity):
                print(f"This replaced another patient's result in {self._out}.", file=sys.stderr)
        elif outcome.duplicate_of:
            print(one_line(f"{scan}: skipped, as it is the scan in {outcome.duplicate_of}"))
        else:
            stale = (
                f" {outcome.folder} still holds an earlier result."
                if files.holds_result(outcome.folder)
                else ""
            )
            prefix = f"{scan}: " if self.is_batch else ""
            print(one_line(f"error: {prefix}{error or outcome.error}{stale}"), file=sys.stderr)

    def __enter__(self) -> Destination:
        return self

    def __exit__(self, interrupted: object, *_: object) -> None:
        outcomes = [self._outcomes[index] for index in sorted(self._outcomes)]
        refused = sum(outcome.error is not None for outcome in outcomes)
        if self.is_batch and outcomes:
            others = [
                other
                for other in other_results(self._out, outcomes)
                if not (self._deidentify and other.scan)
            ]
            write_summary(self._out, [*outcomes, *others])
            write_contact_sheet(self._out, [*outcomes, *others])
            series_of_single_slices = [
                o.report.source.identity.series_uid
                for o in outcomes
                if o.report and o.report.source.shape[2] == 1
                if o.report.source.identity.series_uid
            ]
            if len(series_of_single_slices) > len(set(series_of_single_slices)):
                print(
                    "Some of these files are slices of one series. "
                    "To measure them together, give their folder."
                )
            repeats = sum(outcome.duplicate_of is not None for outcome in outcomes)
            skipped = f", {repeats} skipped as duplicates" if repeats else ""
            print(
                f"{len(outcomes) - refused - repeats} measured, {refused} refused{skipped}. "
                f"See {self._out / SUMMARY} and {CONTACT_SHEET}"
            )
        if refused and not interrupted:
            raise typer.Exit(1)


def _fingerprint(scan: str) -> str:
    """Return the scan's fingerprint, or an empty string if the scan can't be read."""
    with suppress(PandfogError, OSError):
        return fingerprint(require_exists(scan))
    return ""
