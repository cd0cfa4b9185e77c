"""Alter real chests in the ways that hospitals' scans differ from a textbook's, and check results.

    python benchmarks/hard_cases.py [--model BUNDLE] [--split test] [--only WORD...]

The alterations work on the source's voxels with NumPy and SciPy. They share no code with the
training augmentation. The lung that they alter is the labelled one, or on slices without labels,
the model's outline of the unaltered scan. Painted tissue has no features but noise, which is the
hardest case: real consolidation mostly shows its airways.
"""

import argparse
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import pandfog
from builders.scans import EVALUATION_MODEL, SHARED_DATA
from pandfog.inference.bundle import load_bundle
from pandfog_model.data.manifest import UNLABELLED, read_manifest
from robustness import reformatted, thicker

CLEAR_CHESTS = ("hospital/healthy-2.nii.gz", "ct/radiopaedia/radiopaedia-6.nii.gz")


class Chest:
    """A real scan, indexed by column, row and slice: to the left, to the back and to the head."""

    def __init__(self, volume, labels, bundle, side=1):
        geometry = volume.geometry
        self.hu = np.stack([volume.axial(z) for z in range(geometry.axial_shape[0])]).T
        self.spacing_mm = np.array(geometry.axial_spacing_mm[::-1])
        self.affine = np.diag([*self.spacing_mm * (-1, -1, 1), 1])
        self.bundle, self.side = bundle, side
        self.plain = self.segment(self.hu)
        outlined = self.plain.lungs > 0
        labels = outlined if labels is None else labels.T
        self.lung = np.where(labels == UNLABELLED, outlined, labels > 0)
        self.opaque = self.lung & (self.plain.lesions > 0)
        self.x, self.y, self.z = (
            np.broadcast_to(line.astype("f4") * np.float32(mm), self.hu.shape)
            for line, mm in zip(
                np.indices(self.hu.shape, sparse=True), self.spacing_mm, strict=True
            )
        )

    def segment(self, hu, affine=None):
        volume = pandfog.Volume.from_array(hu, self.affine if affine is None else affine)
        self.latest = pandfog.segment(volume, model=self.bundle)
        return self.latest

    @cached_property
    def one_lung(self):
        near = ndimage.maximum_filter(self.plain.lungs == self.side, (9, 9, 3))
        return self.lung & near & (self.plain.lungs != 3 - self.side)

    def painted(self, region, level_hu, noise_hu=12, contrast=False):
        hu = self.hu.copy()
        if contrast:  # Soft tissue takes up a little, and what lies between the lungs a lot.
            soft = ndimage.uniform_filter(hu, (3, 3, 1)) > 0
            between = self.lung.cumsum(0, "i2") * self.lung[::-1].cumsum(0, "i2")[::-1].clip(0, 1)
            central = (between > 0) & (self.y < np.median(self.y[self.lung]) + 10)
            hu += soft * np.where(central, 170, 20).astype("i2")
        hu[region] = np.random.default_rng(0).normal(level_hu, noise_hu, region.sum())
        return hu

    def away_from_lung_mm(self):
        """The distance from the lungs, found at half resolution."""
        coarse = ndimage.distance_transform_edt(~self.lung[::2, ::2], self.spacing_mm * (2, 2, 1))
        return coarse.astype("f4").repeat(2, 0).repeat(2, 1)[: len(self.hu), : self.hu.shape[1]]


def error_points(chest, region, lung, figures):
    """The measured involvement less the true one, which is the region and the scan's own."""
    true = 100 * ((region | chest.opaque) & lung).sum() / lung.sum()
    return (figures.involved_percent or 0) - true


def solid_back(chest, level_hu, contrast=False):
    region = chest.lung & (chest.y > np.quantile(chest.y[chest.lung], 0.7))
    result = chest.segment(chest.painted(region, level_hu, contrast=contrast))
    return error_points(chest, region, chest.lung, result.report.lungs.total)


def filled(chest, share, level_hu, contrast=False):
    height = chest.z - 1.2 * chest.y  # the oblique fissure runs from high at the back
    region = chest.one_lung & (height <= np.quantile(height[chest.one_lung], share))
    lungs = chest.segment(chest.painted(region, level_hu, contrast=contrast)).report.lungs
    return error_points(chest, region, chest.one_lung, (lungs.right, lungs.left)[chest.side - 1])


def even_ground_glass(chest):
    hu = np.where(chest.lung, np.maximum(chest.hu, chest.painted(chest.lung, -600, 30)), chest.hu)
    return 100 - (chest.segment(hu).report.lungs.total.involved_percent or 0)


def pneumonectomy(chest):
    return 100 * np.mean(chest.segment(chest.painted(chest.one_lung, 10)).lungs[chest.one_lung] > 0)


def reconstructed(chest, change):
    figures = chest.segment(*change(chest.hu.astype("f4"), chest.affine)).report.lungs.total
    return (figures.involved_percent or 100) - chest.plain.report.lungs.total.involved_percent


def other_thickness(hu, affine):
    """Merge slices of up to 3 mm in pairs, and split thicker ones in two."""
    if affine[2, 2] <= 3:
        return thicker(hu, affine, 2, 2 * affine[2, 2])
    halves = hu.repeat(2, axis=2)
    return ndimage.correlate1d(halves, [0.25, 0.5, 0.25], axis=2), affine @ np.diag([1, 1, 0.5, 1])


def chest_wall_air(chest):
    distance_mm = chest.away_from_lung_mm()
    inside = ndimage.minimum_filter(chest.hu, (7, 7, 1)) > -400
    lateral = abs(chest.x - chest.x[chest.lung].mean()) > 70
    region = (distance_mm > 10) & (distance_mm < 20) & inside & (chest.hu < 150) & lateral
    return 100 * np.mean(chest.segment(chest.painted(region, -950, 30)).lungs[region] > 0)


def stomach_gas(chest):
    left = chest.plain.lungs == 2
    column, row = (round(ndimage.center_of_mass(left)[axis]) for axis in (0, 1))
    dome = np.argmax(left[column, row]) * chest.spacing_mm[2]
    x, y = chest.x[column, 0, 0] - 5, chest.y[0, row, 0] - 15
    ball = ((chest.x - x) / 40) ** 2 + ((chest.y - y) / 35) ** 2 + ((chest.z - dome + 30) / 35) ** 2
    region = (ball < 1) & (chest.away_from_lung_mm() > 4)
    return 100 * np.mean(chest.segment(chest.painted(region, -990, 10)).lungs[region] > 0)


def dependent_density(chest):
    """Add up to 200 HU at the back of the lungs, fading over 25 mm."""
    behind_mm = chest.lung[:, ::-1].cumsum(1, "i2")[:, ::-1] * np.float32(chest.spacing_mm[1])
    at_back = np.clip((chest.y - np.median(chest.y[chest.lung])) / 30, 0, 1)
    gain = 200 * np.clip(1 - behind_mm / 25, 0, 1) * at_back * chest.lung * (chest.hu < -500)
    return chest.segment(chest.hu + gain).report.lungs.total.involved_percent


def wrong_header(chest, affine):
    """Count what is stated that should not be: the grade, and the right lung's volume."""
    try:
        report = chest.segment(chest.hu, affine(chest.affine)).report
    except pandfog.PandfogError:
        return 0
    return (report.severity.ct_grade is not None) + (report.lungs.right.volume_ml is not None)


def scaled(*factors):
    return partial(wrong_header, affine=lambda affine: affine @ np.diag([*factors, 1]))


class Case(NamedTuple):
    name: str
    unit: str
    limit: float
    measure: Callable[[Chest], float]
    needs_clear_chest: bool = False


ERROR, MARKED, STATED = "error, points", "% taken for lung", "wrong statements"
CASES = (
    Case("Unaltered", "grades withheld", 0, lambda c: c.plain.report.severity.ct_grade is None),
    Case("Back 30 % solid", ERROR, 3, partial(solid_back, level_hu=40)),
    Case("Back 30 % solid, contrast", ERROR, 3, partial(solid_back, level_hu=115, contrast=True)),
    Case("Filled lobe", ERROR, 3, partial(filled, share=0.4, level_hu=35)),
    Case(
        "Filled lobe, contrast", ERROR, 3, partial(filled, share=0.4, level_hu=110, contrast=True)
    ),
    Case("Filled lung", ERROR, 5, partial(filled, share=1, level_hu=40)),
    Case("Even ground glass", "% missed", 10, even_ground_glass),
    Case("Pneumonectomy", MARKED, 10, pneumonectomy),
    Case("Chest-wall air", MARKED, 5, chest_wall_air),
    Case("Stomach gas", MARKED, 5, stomach_gas),
    Case("Coronal reformat", ERROR, 2, partial(reconstructed, change=partial(reformatted, axis=1))),
    Case(
        "Sagittal reformat", ERROR, 2, partial(reconstructed, change=partial(reformatted, axis=0))
    ),
    Case("Another thickness", ERROR, 2, partial(reconstructed, change=other_thickness)),
    Case("Header mirrored", STATED, 0, scaled(-1, 1, 1)),
    Case("Header LPS for RAS", STATED, 0, scaled(-1, -1, 1)),
    Case("Header upside down", STATED, 0, scaled(1, 1, -1)),
    Case("Header with pixels too small", STATED, 0, scaled(0.6, 0.6, 1)),
    Case("Header with slices too far apart", STATED, 0, scaled(1, 1, 2)),
    Case(
        "Header with axes swapped",
        STATED,
        0,
        partial(wrong_header, affine=lambda a: a[[0, 2, 1, 3]]),
    ),
    Case("Header identity", STATED, 0, partial(wrong_header, affine=lambda _: np.eye(4))),
    Case("Clear", "% involved", 0.2, lambda c: c.plain.report.lungs.total.involved_percent, True),
    Case("Dependent density", "% involved", 0.5, dependent_density, True),
)


def labelled_chests(bundle, split="test", names=()):
    """Yield each whole labelled chest of a split. The side to fill alternates between them."""
    rows = read_manifest(SHARED_DATA / "ct/manifest.csv")
    rows = [row for row in rows if row.split == split and row.lung and row.lesion]
    for number, row in enumerate(rows):
        if not names or row.image.name.startswith(tuple(names)):
            scan = row.load()
            yield row.image.name, Chest(scan.volume, scan.lung, bundle, 1 + number % 2)


def clear_chests(bundle):
    for name in CLEAR_CHESTS:
        yield name.rpartition("/")[2], Chest(pandfog.read_scan(SHARED_DATA / name), None, bundle)


def cell(case, chest):
    """Measure one case. A miss is bold, and has a dagger if the report gave it no grade."""
    chest.latest = chest.plain
    value = float(case.measure(chest))
    dagger = "†" * (chest.latest.report.severity.ct_grade is None)
    return f"{round(value, 2):g}" if abs(value) <= case.limit else f"**{value:.2g}**{dagger}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EVALUATION_MODEL)
    parser.add_argument("--split", default="test")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--scans", nargs="+", default=())
    options = parser.parse_args()
    bundle, missed = load_bundle(options.model), 0
    wanted = [case for case in CASES if any(word in case.name for word in options.only)]
    groups = labelled_chests(bundle, options.split, options.scans), clear_chests(bundle)
    for is_clear, chests in enumerate(groups):
        cases = [case for case in wanted if case.needs_clear_chest == is_clear]
        if not cases:
            continue
        cells = {name: [cell(case, chest) for case in cases] for name, chest in chests}
        print("| Case | Unit | Limit |", " | ".join(n.partition(".")[0] for n in cells), "|")
        for case, row in zip(cases, zip(*cells.values(), strict=True), strict=True):
            print(f"| {case.name} | {case.unit} | {case.limit:g} |", " | ".join(row), "|")
            missed += sum(text.startswith("**") for text in row)
    print(f"{missed} beyond their limits")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
