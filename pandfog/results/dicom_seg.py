"""The masks as a DICOM segmentation of four binary segments. Those of the lungs include their lesions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import highdicom as hd
import numpy as np
from pydicom.charset import convert_encodings
from pydicom.dataset import Dataset
from pydicom.sr.coding import Code

from pandfog.labels import CLEANED_LABELS, LESION_OF, SIDE_OF, Lesion, Side
from pandfog.masks import Masks
from pandfog.results.dicom_frames import per_frame_groups, raw_sequence, refer_to
from pandfog.results.dicom_study import CHARACTER_SET, SOFTWARE, Study, decimals
from pandfog.results.pictures import LEGEND
from pandfog.results.report import Report
from pandfog.source import PlaneReference

ORGAN = Code("91772007", "SCT", "Organ")
ABNORMAL = Code("49755003", "SCT", "Morphologically Abnormal Structure")
RAS_TO_LPS = np.array([-1, -1, 1])


@dataclass(frozen=True)
class Segment:
    label: str
    category: Code
    kind: Code
    covers: Sequence[bool]
    """By cleaned label."""


SEGMENTS = (
    Segment("Right lung", ORGAN, Code("3341006", "SCT", "Right lung"), [v == Side.RIGHT for v in SIDE_OF]),
    Segment("Left lung", ORGAN, Code("44029006", "SCT", "Left lung"), [v == Side.LEFT for v in SIDE_OF]),
    Segment(
        "Ground glass",
        ABNORMAL,
        Code("RID28531", "RADLEX", "Ground-glass opacity"),
        [v == Lesion.GROUND_GLASS for v in LESION_OF],
    ),
    Segment(
        "Consolidation",
        ABNORMAL,
        Code("RID43255", "RADLEX", "Consolidation"),
        [v == Lesion.CONSOLIDATION for v in LESION_OF],
    ),
)


def write_segmentation(
    path: Path, masks: Masks, references: Sequence[PlaneReference], report: Report, study: Study
) -> Dataset:
    """highdicom makes the object with one frame. The real frames are streamed in, since it would hold them all."""
    dataset = _one_frame(masks, references[0], report, study)
    counts = np.stack(list(masks.voxels_per_label(CLEANED_LABELS)))
    frames = [
        (number, int(plane))
        for number, segment in enumerate(SEGMENTS, 1)
        for plane in np.flatnonzero(counts @ segment.covers)
    ]
    sources = [refer_to(reference) for reference in {r.sop_instance_uid: r for r in references}.values()]
    dataset.NumberOfFrames = len(frames)
    for holder, element in (
        (dataset, per_frame_groups(frames, references)),
        (dataset, raw_sequence("SourceImageSequence", sources)),
        (dataset.ReferencedSeriesSequence[0], raw_sequence("ReferencedInstanceSequence", sources)),
    ):
        holder[element.tag] = element
    dataset.set_original_encoding(False, True, convert_encodings(CHARACTER_SET))  # or pydicom would parse them again
    with TemporaryFile(dir=path.parent) as pixels:
        _pack_bits(masks, frames, pixels)
        dataset.add_new("PixelData", "OB", pixels)
        study.save(dataset, path)
    del dataset.PixelData
    return dataset


def _one_frame(masks: Masks, first: PlaneReference, report: Report, study: Study) -> Dataset:
    geometry, image = masks.volume.geometry, study.stand_in(first)
    step_mm, row_mm, column_mm = geometry.spacing_mm
    across, down, _ = np.array(geometry.affine)[:3, :3].T * RAS_TO_LPS
    _, image.Rows, image.Columns = geometry.shape
    image.ImageOrientationPatient = decimals(*across / column_mm, *down / row_mm)
    image.ImagePositionPatient, image.PixelSpacing = decimals(*first.position_mm), decimals(row_mm, column_mm)
    # Readers rebuild the stack from these, so they give the step between planes, not the source's slice thickness.
    (image.SliceThickness,) = (image.SpacingBetweenSlices,) = decimals(step_mm)
    family = Code("123110", "DCM", "Artificial Intelligence")
    algorithm = hd.AlgorithmIdentificationSequence(SOFTWARE, family, f"{study.version} {report.model.sha256[:12]}")
    descriptions = [
        hd.seg.SegmentDescription(
            number,
            s.label,
            s.category,
            s.kind,
            "AUTOMATIC",
            algorithm,
            display_color=hd.color.CIELabColor.from_rgb(*LEGEND[s.label]),
        )
        for number, s in enumerate(SEGMENTS, 1)
    ]
    pixels = np.zeros((1, image.Rows, image.Columns), np.uint8)
    pixels[0, 0, 0] = 1
    series = study.new_series(9001, "PANDFOG lungs and opacity (research)")
    dataset = hd.seg.Segmentation([image], pixels, "BINARY", descriptions, content_label="LUNG_OPACITY", **series)
    dataset.SegmentsOverlap, dataset.ContentCreatorName = "YES", ""
    return dataset


def _pack_bits(masks: Masks, frames: Sequence[tuple[int, int]], file: IO[bytes]) -> None:
    """Frames follow one another bit by bit, so eight at a time end on a byte."""
    for start in range(0, len(frames), 8):
        planes = [masks.plane(plane, SEGMENTS[number - 1].covers) for number, plane in frames[start : start + 8]]
        file.write(np.packbits(planes, bitorder="little").tobytes())
    file.write(b"\0" * (file.tell() % 2))
    file.seek(0)
