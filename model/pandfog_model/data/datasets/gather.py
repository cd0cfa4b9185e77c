"""Converts published collections into one folder with a manifest, split by patient."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from pandfog.errors import SettingsError
from pandfog.storage.ownership import require_writable, write_output
from pandfog_model.data.datasets import covid_ct_seg, medseg, mosmed, nnunet
from pandfog_model.data.datasets.case import Case
from pandfog_model.data.manifest import write_manifest

MANIFEST = "manifest.csv"
UNKNOWN_PATIENT = "unknown"
HELD_OUT_PATIENTS = {
    "coronacases": ("001", "010"),
    "radiopaedia": ("slices-42", "slices-66"),
    "sirm": ("1", "6", "11", "16", "21", "31", "36", "41", "46"),
}
"""The patients that the shipped model was not trained on. They are the first to go to `test`."""


def find_cases(folders: Sequence[Path]) -> list[Case]:
    """Find the cases of every known collection in the folders.

    Raises:
        SettingsError: If a folder does not exist, or holds no known collection.
    """
    cases: dict[tuple[str, str], Case] = {}
    for folder in folders:
        if not folder.is_dir():
            raise SettingsError(
                f"{folder} is not a folder", "Check the path, and unzip the downloads."
            )
        readers = nnunet, covid_ct_seg, mosmed, medseg
        found = [case for reader in readers for case in reader.cases(folder)]
        if not found:
            raise SettingsError(
                f"{folder} holds no COVID-19-CT-Seg, MosMed, MedSeg or nnU-Net data with masks",
                "Unzip each download into a folder of its name, and give the folder above them.",
            )
        cases |= {(case.site, case.name): case for case in found}
    return list(cases.values())


def gather(
    cases: Sequence[Case],
    out: Path,
    *,
    test_share: float,
    val_share: float,
    on_case: Callable[[int], None],
) -> list[dict[str, str]]:
    """Write each case as NIfTI in Hounsfield units, and then write the manifest.

    Args:
        cases: The cases, as `find_cases` returns them.
        out: The output folder, which must not hold a manifest yet.
        test_share: The share of each site's patients that go to `test`.
        val_share: The share that go to `val`.
        on_case: Called after each case, with the number written so far.

    Returns:
        The manifest's rows.
    """
    require_writable(out)
    if (out / MANIFEST).exists():
        raise SettingsError(
            f"{out / MANIFEST} exists, and its splits may be in use", "Name another folder."
        )
    splits, records = _splits(cases, test_share, val_share), []
    for case in cases:
        split = splits.get((case.site, case.patient), "train")
        record = {"site": case.site, "patient": case.patient or UNKNOWN_PATIENT, "split": split}
        for column, content in case.load().as_files().items():
            record[column] = (
                f"{case.site}/{case.name}{'' if column == 'image' else '_' + column}.nii.gz"
            )
            write_output(out / record[column], content)
        records.append(record)
        on_case(len(records))
    write_manifest(out / MANIFEST, records)
    return records


def _splits(
    cases: Sequence[Case], test_share: float, val_share: float
) -> dict[tuple[str, str | None], str]:
    """Choose each site's `test` and `val` patients, by a hash of their identifiers.

    A site with a scan of an unknown patient is not split, because that scan could belong to any of
    its other patients.
    """
    splits: dict[tuple[str, str | None], str] = {}
    for site in {case.site for case in cases}:
        patients = {case.patient for case in cases if case.site == site}
        unseen = HELD_OUT_PATIENTS.get(site, ())
        order = sorted(
            filter(None, patients),
            key=lambda patient: (patient not in unseen, hashlib.sha256(patient.encode()).digest()),
        )
        held = ["test"] * round(test_share * len(order)) + ["val"] * round(val_share * len(order))
        if None not in patients:
            splits |= {
                (site, patient): split for patient, split in zip(order[:-1], held, strict=False)
            }
    return splits
