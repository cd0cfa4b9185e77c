"""Check what the estimated lobes do to the CT severity score, and against radiologists' marks.

    python benchmarks/lobe_scores.py [--model BUNDLE]

`pandfog evaluate lobes/manifest.csv` gives the lobes' Dice.
"""

import argparse
import csv
from collections import Counter

import numpy as np

import pandfog
from builders.scans import EVALUATION_MODEL, SHARED_DATA
from pandfog.analysis.severity import score_of
from pandfog.image.lobes import FIVE_LOBES, LUNG_OF_LOBE
from pandfog.inference.bundle import load_bundle
from pandfog_model.data.manifest import read_manifest
from pandfog_model.lobes.manifest import read_lobe_rows
from pandfog_model.lobes.scores import lobes_by_shape

SMALLEST_MM2 = 50
UNMARKED_MAY_BE_ILL = {"pneumonia-1"}
"""This patient's disease reaches far beyond the marks, so only the marks count."""


def donors(bundle):
    """Yield the labelled lesions of each whole `test` chest, with its lungs, in axial order."""
    for row in read_manifest(SHARED_DATA / "ct/manifest.csv"):
        if row.split == "test" and row.lung and row.lesion:
            scan = row.load()
            lungs = pandfog.segment(scan.volume, model=bundle).lungs
            yield scan.lesion > 0, scan.volume.geometry.to_axial(lungs.T)


def placed(lesions, theirs, ours):
    """Stretch each of a donor's lungs, with its lesions, onto the box of the same lung of ours."""
    moved = np.zeros(ours.shape, bool)
    for side in (1, 2):
        source, target = np.argwhere(theirs == side), np.argwhere(ours == side)
        share = (target - target.min(0) + 0.5) / (np.ptp(target, axis=0) + 1)
        cells = (source.min(0) + share * (np.ptp(source, axis=0) + 1)).astype(int)
        moved[*target.T] = lesions[*cells.T]
    return moved


def ct_score(lobes, lesions):
    return sum(score_of(100 * lesions[lobes == lobe.value].mean()) for lobe in FIVE_LOBES)


def score_errors(bundle):
    """Count how far the score from estimated lobes is from that of the true ones."""
    errors, patients = Counter(), list(donors(bundle))
    for row in read_lobe_rows(SHARED_DATA / "lobes/manifest.csv"):
        if row.split == "test" and not row.has_scan:
            lobes = row.load()[1]
            lungs = np.take(LUNG_OF_LOBE, lobes).astype("u1")
            estimated = lobes_by_shape(lungs, bundle)
            for lesions in (placed(*patient, lungs) for patient in patients):
                errors[abs(ct_score(estimated, lesions) - ct_score(lobes, lesions))] += 1
    return errors


def found_and_marked(row, bundle):
    """For each slice and lobe, whether the result has opacity there and whether it was marked."""
    result = pandfog.segment(SHARED_DATA / "hospital" / row["image"], model=bundle)
    geometry = result.segmentation.geometry
    lobes = geometry.to_axial((result.lobes * (result.lesions > 0)).T)
    pixels = np.array([np.bincount(plane.ravel(), minlength=6)[1:] for plane in lobes])
    with (SHARED_DATA / "hospital" / row["slices"]).open(encoding="utf-8") as file:
        marks = [[line[lobe.key] == "1" for lobe in FIVE_LOBES] for line in csv.DictReader(file)]
    involved = [lobe.involved_percent >= 0.5 for _, lobe in result.report.lobes]
    by_slice = pixels * geometry.pixel_area_mm2 >= SMALLEST_MM2, np.array(marks)
    return {"lobe": (np.array(involved), np.any(marks, axis=0)), "slice and lobe": by_slice}


def fraction(hits):
    return f"{hits.mean():.0%} of {hits.size}" if hits.size else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EVALUATION_MODEL)
    bundle = load_bundle(parser.parse_args().model)
    errors = score_errors(bundle)
    print(
        f"Of {errors.total()} placements, the score is exact in {errors[0] / errors.total():.0%}, "
        f"within 1 point in {(errors[0] + errors[1]) / errors.total():.0%}, "
        f"and off by at most {max(errors)}."
    )
    print("| Patient | By | Sensitivity | Specificity |")
    with (SHARED_DATA / "hospital/manifest.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for unit, (found, marked) in found_and_marked(row, bundle).items():
                clear = ~marked & (row["patient"] not in UNMARKED_MAY_BE_ILL)
                cells = row["patient"], unit, fraction(found[marked]), fraction(~found[clear])
                print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
