"""Masks in a DICOM Segmentation object."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.utils import iter_pixels

from pandfog.errors import NotAScanError, UnsuitableScanError
from pandfog.image.arrays import Mask
from pandfog.image.segment_names import meaning_of
from pandfog.image.volume import LPS_TO_RAS, Geometry, Volume
from pandfog.scans.headers import damage_named, looks_like_dicom, read_dataset
from pandfog.scans.masks.label_maps import on_scan
from pandfog.scans.members import file_member
from pandfog.scans.tags import text

ON_A_PLANE_MM = 0.1


class Seg:
    """An open SEG, binary, fractional or a label map. `names` lists its segments."""

    def __init__(self, path: Path, scan: Volume) -> None:
        self._path, self._scan, self._member = path, scan, file_member(path, path.name)
        with damage_named(self._member), self._member.open() as file:
            is_dicom = looks_like_dicom(file, self._member)
            self._seg = seg = (
                read_dataset(file, self._member, pixels=True) if is_dicom else Dataset()
            )
            if text(seg, "Modality") != "SEG":
                raise NotAScanError(
                    f"{path} is not a mask", "Give a NIfTI, NRRD or MetaImage file, or a DICOM SEG."
                )
            self._require_of_this_series()
            self.names = list(map(_name, seg.SegmentSequence))

    def segment(self, index: int) -> Mask:
        """One segment on the scan's voxels, in axial order."""
        seg, scan = self._seg, self._scan.geometry
        with damage_named(self._member):
            number = seg.SegmentSequence[index].SegmentNumber
            groups = list(seg.PerFrameFunctionalGroupsSequence)
            geometry, planes = self._grid(groups)
            is_label_map = seg.SegmentationType == "LABELMAP"
            wanted = [
                frame
                for frame, group in enumerate(groups)
                if is_label_map
                or self._item(group, "SegmentIdentificationSequence").ReferencedSegmentNumber
                == number
            ]
            stored, half = (
                np.zeros(geometry.shape, np.uint8),
                seg.get("MaximumFractionalValue", 1) / 2,
            )
            for frame, pixels in zip(wanted, iter_pixels(seg, indices=wanted), strict=False):
                stored[planes[frame]] |= pixels == number if is_label_map else pixels > half
        return on_scan(stored, geometry, scan, self._path) > 0

    def _require_of_this_series(self) -> None:
        source = self._scan.source
        ours = {source.identity.series_uid, *(image.series_uid for image in source.references)}
        theirs = {
            text(s, "SeriesInstanceUID") for s in self._seg.get("ReferencedSeriesSequence", ())
        }
        frame = text(self._seg, "FrameOfReferenceUID")
        if source.format != "dicom":
            raise UnsuitableScanError(
                f"{self._path} is a DICOM SEG, and only a DICOM scan shows whether it is its own",
                "Give the series that it was drawn on.",
            )
        if not (
            (ours & theirs) - {""}
            if theirs
            else frame == source.identity.frame_of_reference_uid != ""
        ):
            raise UnsuitableScanError(
                f"{self._path} is a SEG of another series",
                "Give the series that it was drawn on. In a study, pick it with --series. "
                "A de-identified SEG refers to no series.",
            )

    def _grid(self, groups: list[Dataset]) -> tuple[Geometry, NDArray[np.intp]]:
        """Return a grid that holds every frame, and the plane of that grid that each lies on."""
        seg, scan = self._seg, self._scan.geometry
        positions = np.array(
            [self._item(g, "PlanePositionSequence").ImagePositionPatient for g in groups], float
        )
        turned = self._item(groups[0], "PlaneOrientationSequence").ImageOrientationPatient
        measures = self._item(groups[0], "PixelMeasuresSequence")
        directions = np.array(turned, float).reshape(2, 3)
        affine = np.eye(4)
        affine[:3, :2] = directions.T * np.array(measures.PixelSpacing, float)[::-1]
        # Frames on the scan's own images are matched by position, as those may lie unevenly.
        images = np.array([image.position_mm for image in self._scan.source.references])
        nearest = np.array([np.linalg.norm(images - at, axis=1).argmin() for at in positions])
        if (
            (seg.Rows, seg.Columns) == scan.shape[1:]
            and np.allclose((LPS_TO_RAS @ affine)[:3, :2], np.array(scan.affine)[:3, :2], atol=1e-3)
            and abs(images[nearest] - positions).max() < ON_A_PLANE_MM
        ):
            return scan, nearest
        normal = np.cross(*directions)
        heights_mm = positions @ normal
        gaps_mm = np.diff(np.unique(heights_mm.round(2)))
        step_mm = float(measures.get("SpacingBetweenSlices") or gaps_mm.min(initial=np.inf))
        step_mm = step_mm if np.isfinite(step_mm) else float(measures.SliceThickness)
        planes = np.rint((heights_mm - heights_mm.min()) / step_mm).astype(np.intp)
        affine[:3, 2], affine[:3, 3] = step_mm * normal, positions[heights_mm.argmin()]
        if abs(affine[:3, 3] + np.outer(planes, affine[:3, 2]) - positions).max() > step_mm / 4:
            raise UnsuitableScanError(
                f"The frames of {self._path} lie neither on the scan's images nor on one grid",
                "Export it again, on the scan's own slices.",
            )
        shape = int(planes.max()) + 1, seg.Rows, seg.Columns
        return Geometry.checked(shape, LPS_TO_RAS @ affine), planes

    def _item(self, group: Dataset, keyword: str) -> Dataset:
        """One functional group of a frame, which all frames may share."""
        holder = group if keyword in group else self._seg.SharedFunctionalGroupsSequence[0]
        item: Dataset = getattr(holder, keyword)[0]
        return item


def _name(segment: Dataset) -> str:
    """A segment's label or, if that means nothing here, the words of its coded type."""
    kind = segment.get("SegmentedPropertyTypeCodeSequence") or []
    modifiers = [m for k in kind for m in k.get("SegmentedPropertyTypeModifierCodeSequence", ())]
    label = text(segment, "SegmentLabel")
    coded = " ".join(text(code, "CodeMeaning") for code in (*modifiers, *kind))
    return coded if meaning_of(coded) and not meaning_of(label) else label
