"""Commands that measure and compare scans in this process, with no agent."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pandfog.errors import (
    BundleError,
    OccupiedError,
    OutputError,
    PandfogError,
    SettingsError,
    explained,
    one_line,
)
from pandfog_cli.options import SCANS_HELP, Json, Model, Out, Series

if TYPE_CHECKING:
    from pandfog.results.report import Report

PseudonymKey = Annotated[
    Path | None,
    typer.Option(help="De-identify, but give each patient a code made with this file's secret."),
]
Deidentify = Annotated[
    bool, typer.Option("--deidentify", help="Leave identity out of every file written.")
]


def segment(
    scans: Annotated[list[str], typer.Argument(metavar="SCAN...", help=SCANS_HELP)],
    out: Out,
    model: Model = None,
    series: Series = None,
    deidentify: Deidentify = False,
    pseudonym_key: PseudonymKey = None,
    every_slice: Annotated[
        bool, typer.Option("--every-slice", help="Outline all thin slices, not one in 2.5 mm.")
    ] = False,
) -> None:
    """Outline and measure scans on this machine, with no network."""
    from pandfog.inference.bundle import load_bundle
    from pandfog.pipeline import segment
    from pandfog.results.batch import Outcome, earlier_report
    from pandfog.results.pseudonyms import Pseudonyms
    from pandfog_cli.outcomes import Destination
    from pandfog_cli.progress import progress

    bundle = load_bundle(model)
    pseudonyms = Pseudonyms.read(pseudonym_key) if pseudonym_key else None
    deidentify, key_id = deidentify or bool(pseudonyms), pseudonyms.key_id if pseudonyms else ""
    with (
        Destination(scans, out, deidentify=deidentify, key_id=key_id) as destination,
        progress("scan", len(scans)) as show,
    ):
        done = {
            folder: report
            for folder in (out.expanduser().glob("*/") if destination.is_batch else ())
            if (report := earlier_report(folder))
            if not (every_slice and report.slices_per_outline > 1)
            if _is_current(report, bundle.sha256, series, deidentify)
        }
        folder_of = {_content(report): folder for folder, report in sorted(done.items())}
        for index, (scan, folder) in enumerate(zip(scans, destination.folders, strict=True)):
            show(index, "")
            name = "" if deidentify else scan
            if folder in done:
                outcome = Outcome(name, folder, done[folder])
                destination.record(index, outcome, shown_as=scan, remark=" Done before.")
                continue
            try:
                result = segment(scan, model=bundle, series=series, every_slice=every_slice)
                report = result.report.deidentified(pseudonyms) if deidentify else result.report
                content = _content(report)
                # An outdated result in the folder is made again, so that it does not stay there.
                if content in folder_of and not folder.exists():
                    outcome = Outcome(name, folder, duplicate_of=folder_of[content])
                    destination.record(index, outcome, shown_as=scan)
                    continue
                result.save(folder, deidentify=deidentify, pseudonyms=pseudonyms)
                folder_of.setdefault(content, folder)
            except Exception as caught:
                error = explained(caught)
                occupied = isinstance(error, OccupiedError)
                if isinstance(error, OutputError | BundleError) and not occupied:
                    raise  # the next scan would fail in the same way
                # An error's text may quote file names, which can identify the patient.
                reason = f"Refused: {type(error).__doc__}" if deidentify else str(error)
                destination.record(
                    index, Outcome(name, folder, error=reason), shown_as=scan, error=str(error)
                )
                if not occupied:
                    _file_refusal(scan, folder, error, reason, deidentify)
            else:
                destination.record(index, Outcome(name, folder, report), shown_as=scan)
        show(len(scans), "")


def measure(
    scan: Annotated[str, typer.Argument(metavar="SCAN", help="Any scan that `segment` reads.")],
    out: Out,
    lungs: Annotated[
        list[Path] | None, typer.Option(help="1 right and 2 left, or 1 for both.")
    ] = None,
    lesions: Annotated[
        list[Path] | None, typer.Option(help="1 ground glass, 2 consolidation, 3 of unstated kind.")
    ] = None,
    lobes: Annotated[
        list[Path] | None,
        typer.Option(help="1 to 3 right upper, middle and lower; 4 and 5 left upper and lower."),
    ] = None,
    effusion: Annotated[
        list[Path] | None, typer.Option(help="1 right and 2 left, or 1 for both.")
    ] = None,
    seg: Annotated[
        list[Path] | None, typer.Option(help="A DICOM SEG or a .seg.nrrd with named segments.")
    ] = None,
    model: Model = None,
    series: Series = None,
    deidentify: Deidentify = False,
    pseudonym_key: PseudonymKey = None,
) -> None:
    """Measure a scan with your own masks. The model estimates any that are missing."""
    from pandfog.pipeline import measure
    from pandfog.results.batch import Outcome
    from pandfog.results.pseudonyms import Pseudonyms
    from pandfog_cli.outcomes import Destination

    options = {"lungs": lungs, "lesions": lesions, "lobes": lobes, "effusion": effusion, "seg": seg}
    if repeated := [name for name, paths in options.items() if paths and len(paths) > 1]:
        raise SettingsError(
            f"--{repeated[0]} is given more than once", "Join those masks into one file."
        )
    masks = {name: paths[0] for name, paths in options.items() if paths}
    pseudonyms = Pseudonyms.read(pseudonym_key) if pseudonym_key else None
    with Destination([scan], out) as destination:
        (folder,) = destination.folders
        destination.protect(str(path) for path in masks.values())
        result = measure(scan, model=model, series=series, **masks)
        result.save(folder, deidentify=deidentify, pseudonyms=pseudonyms)
        destination.record(0, Outcome(scan, folder, result.report))


def _content(report: Report) -> tuple[str, str]:
    """What two copies of one patient's scan have in common."""
    return report.source.content_sha256, report.source.identity.canonical()


def _is_current(report: Report, model: str, series: str | None, deidentify: bool) -> bool:
    """Whether a run with these options would give this report again."""
    from pandfog.scans.choice import ASKED_FOR, asked_for

    identified = bool(report.source.identity.name)
    choice = report.source.choice
    same_series = choice == asked_for(series) if series else not choice.endswith(ASKED_FOR)
    # Release 0.1.0, whose reports list no segments, could measure part of a study that is whole.
    in_doubt = report.source.format == "dicom" and (choice or report.severity.withheld)
    if in_doubt and not report.segments:
        return False
    if any(segment.origin != "model" for segment in report.segments):
        return False
    return report.model.sha256 == model and identified != deidentify and same_series


def _file_refusal(
    scan: str, folder: Path, error: PandfogError, reason: str, deidentify: bool
) -> None:
    """For a DICOM study, save an image that says why it was refused.

    An earlier result in the folder is never touched.
    """
    from pandfog.image.source import Identity
    from pandfog.results.refusal import save_refusal
    from pandfog.scans.dicom import study_of

    if scan and (study := study_of(Path(scan).expanduser(), error)):
        save_refusal(folder, reason, Identity() if deidentify else study)


def compare(
    earlier: Annotated[Path, typer.Argument(help="The earlier scan's result folder.")],
    later: Annotated[Path, typer.Argument(help="The later scan's result folder.")],
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            help="Also write a page with pictures: FILE.html, or a folder for comparison.html.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the change between two results of one patient."""
    from pandfog.results.comparison import LOBES_NOTE, compare
    from pandfog.results.folder import write_page
    from pandfog.results.wording import involvement, iso_date
    from pandfog_cli.tables import print_table

    pair = compare(earlier, later)
    if out:
        page = out if out.suffix.lower() == ".html" else out / "comparison.html"
        write_page(page, pair.page())
        print(f"Wrote {page}", file=sys.stderr)
    if as_json:
        print(pair.comparison.model_dump_json(indent=2))
        return
    print_table(
        [
            {
                "": when,
                "study": iso_date(r.source.identity.study_date),
                "grade": r.severity.headline,
                "score, of 25": r.severity.ct_score,
            }
            for when, r in zip(("earlier", "later"), pair.reports, strict=True)
        ]
    )
    lungs, lobes = pair.comparison.lungs, pair.comparison.lobes
    print_table(
        [
            {
                "involved": name.replace("_", " "),
                "earlier": involvement(part.earlier),
                "later": involvement(part.later),
                "change, points": (
                    None if part.change_points is None else f"{part.change_points:+.1f}"
                ),
                "noise, points": lungs[name].smallest_change_points if name in lungs else None,
                "": lungs[name].verdict if name in lungs else None,
            }
            for name, part in (lungs | lobes).items()
        ]
    )
    notes = [LOBES_NOTE] if lobes else []
    for line in (*pair.comparison.warnings, *notes, pair.comparison.notice):
        print(one_line(line))
