"""Measure what slice subsampling costs in accuracy, against `every_slice=True`.

With subsampling, the network sees one thin slice in every 2.5 mm. The slices of the labelled test
volumes are about 3 mm apart, so it does not apply to them. They are therefore made thin here:
blends of neighbours go between their slices, 1.25 mm apart, and only the labelled slices are
scored.

    python benchmarks/subsampling.py [MODEL]
"""

import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

import pandfog
from builders.scans import COVID_CHEST, EVALUATION_MODEL, SHARED_DATA, restack, thin_chest
from pandfog.inference.bundle import load_bundle
from pandfog_model.data.manifest import read_manifest
from pandfog_model.evaluation.scores import SMALLEST_LESION_VOXELS

MOST_POINTS, STEP_MM = 0.3, 1.25


def dice(found, true):
    return (
        200
        * np.count_nonzero(found & true)
        / max(1, np.count_nonzero(found) + np.count_nonzero(true))
    )


def both_ways(scan, model):
    return [pandfog.segment(scan, model=model, every_slice=every) for every in (False, True)]


def thinned(scan):
    """Return the volume at 1.25 mm, and the indices of its labelled slices."""
    geometry = scan.volume.geometry
    step_mm, row_mm, column_mm = geometry.axial_spacing_mm
    planes = np.stack([scan.volume.axial(z) for z in range(geometry.axial_shape[0])])
    labelled = np.rint(np.arange(len(planes)) * step_mm / STEP_MM).astype(int)
    places = np.interp(np.arange(labelled[-1] + 1), labelled, np.arange(len(planes)))
    below, above = planes[places.astype(int)], planes[np.ceil(places).astype(int)]
    share = np.float32(places % 1)
    thin = np.rint(below + share[:, None, None] * (above - below)).astype("i2")
    return pandfog.Volume.from_array(thin.T, np.diag([-column_mm, -row_mm, STEP_MM, 1])), labelled


def main():
    model, gaps, losses = load_bundle(sys.argv[1] if sys.argv[1:] else EVALUATION_MODEL), [], []
    print(
        "scan                  involved: subsampled, every slice"
        "    lesion Dice: subsampled, every slice"
    )

    def report(name, results, scores):
        involved = [result.report.lungs.total.involved_percent for result in results]
        gaps.append(abs(involved[0] - involved[1]))
        print(f"{name:32} {involved[0]:8.2f} {involved[1]:8.2f}    {scores}", flush=True)

    for row in read_manifest(SHARED_DATA / "ct/manifest.csv"):
        scan = row.load() if row.split == "test" and row.lung else None
        if scan and np.count_nonzero(scan.lesion) >= SMALLEST_LESION_VOXELS:
            volume, labelled = thinned(scan)
            results = both_ways(volume, model)
            fast, full = (
                dice(result.lesions.T[labelled] > 0, scan.lesion > 0) for result in results
            )
            losses.append(full - fast)
            report(f"{row.image.name} made thin", results, f"{fast:20.1f} {full:8.1f}")
    made_thin, gaps[:] = fmean(gaps), []
    with TemporaryDirectory() as name:
        made = (
            thin_chest(Path(name, "thin-chest")),
            restack(Path(name, "thin-chest-2"), np.arange(1, 247) / 2, STEP_MM),
        )
        for scan in (*sorted(COVID_CHEST.parent.iterdir()), *made):
            fast, full = results = both_ways(scan, model)
            report(
                scan.name,
                results,
                f"no labels; the two agree at {dice(fast.lesions > 0, full.lesions > 0):.1f}",
            )
    print(
        f"Made thin, in the mean: {fmean(losses):.2f} of Dice lost, "
        f"and a gap in involvement of {made_thin:.2f}"
    )
    print(f"The DICOM scans' largest gap: {max(gaps):.2f}. Each target: {MOST_POINTS}")
    return max(fmean(losses), made_thin, *gaps) > MOST_POINTS


if __name__ == "__main__":
    sys.exit(main())
