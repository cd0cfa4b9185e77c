"""Simulate severe disease in a real scan, and see what is measured.

A lobe-sized region is filled with fluid, and then a whole lung.

    python benchmarks/severe.py [--model BUNDLE] [--manifest CSV --split val]

The lung to fill comes from the labels. On slices without labels, it comes from the model's outline
of the unaltered scan. The fluid has no features except noise, which is the hardest case: real
consolidation mostly shows its airways.
"""

import argparse
from pathlib import Path

import numpy as np

import pandfog
from builders.scans import EVALUATION_MODEL, SHARED_DATA
from pandfog.image.segments import SIDES
from pandfog_model.data.datasets.case import upright
from pandfog_model.data.manifest import UNLABELLED, read_manifest

FLUID_HU, NOISE_HU, LOBE_SHARE = 35, 12, 0.4


def fillings(scan, side, model=None):
    """Fill nothing, a lower lobe and the whole lung, in turn.

    For each, yield its name, the percent of that lung that is now opaque, and the report.
    """
    geometry = scan.volume.geometry
    step_mm, row_mm, _ = geometry.axial_spacing_mm
    hu = np.stack([scan.volume.axial(z) for z in range(geometry.axial_shape[0])])
    plain = pandfog.segment(scan.volume, model=model)
    sides, opaque = geometry.to_axial(plain.lungs.T), geometry.to_axial(plain.lesions.T) > 0
    lung = (sides == side) & ((scan.lung > 0) | (scan.lung == UNLABELLED))
    z, row, _ = np.ogrid[: hu.shape[0], : hu.shape[1], :1]
    # The oblique fissure runs from high at the back to low at the front.
    height = np.broadcast_to(z * step_mm - 1.2 * row * row_mm, hu.shape)
    lobe = lung & (height < np.quantile(height[lung], LOBE_SHARE))
    fluid = np.random.default_rng(0).normal(FLUID_HU, NOISE_HU, hu.shape).astype(np.int16)
    yield "none", 100 * (opaque & lung).sum() / lung.sum(), plain.report
    for name, region in (("lobe", lobe), ("lung", lung)):
        filled = upright(np.where(region, fluid, hu), row_mm, step_mm)
        report = pandfog.segment(filled, model=model).report
        yield name, 100 * (region | (opaque & lung)).sum() / lung.sum(), report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EVALUATION_MODEL)
    parser.add_argument("--manifest", type=Path, default=SHARED_DATA / "ct/manifest.csv")
    parser.add_argument("--split", default="test")
    options = parser.parse_args()
    rows = [
        row
        for row in read_manifest(options.manifest)
        if row.split == options.split and row.lung and row.lesion
    ]
    print(
        f"{'scan':24}{'side':7}{'filled':8}{'opaque %':>9}{'measured %':>12}{'lung ml':>9}  grade"
    )
    for number, row in enumerate(rows):
        side = SIDES[number % 2].value
        for name, expected, report in fillings(row.load(), side, options.model):
            lung, severity = getattr(report.lungs, side.name.lower()), report.severity
            grade = severity.withheld[:70] if severity.ct_grade is None else severity.ct_grade
            figures = f"{expected:9.1f}{lung.involved_percent or 0:12.1f}{lung.volume_ml:9.0f}"
            print(f"{row.image.name:24}{side.name.lower():7}{name:8}{figures}  {grade}", flush=True)


if __name__ == "__main__":
    main()
