"""The masks as a DICOM segmentation of four binary segments. Those of the lungs include their lesions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from pydicom import uid
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset

from pandfog.image.arrays import Bytes, Indices
from pandfog.image.labels import LESION_OF, SIDE_OF, Lesion, Side
from pandfog.image.masks import Masks
from pandfog.image.source import SOFTWARE, PlaneReference, Source
from pandfog.image.volume import Geometry
from pandfog.results.dicom.items import code, decimals, item
from pandfog.results.dicom.study import Study, compression_history, is_uid, new_uid, release
from pandfog.results.report import Report

ORGAN, ABNORMAL = (
    code("91772007", "SCT", "Organ"),
    code("49755003", "SCT", "Morphologically Abnormal Structure"),
)
SOURCE_IMAGE = code("121322", "DCM", "Source image for image processing operation")
SEGMENTATION = code("113076", "DCM", "Segmentation")
DIMENSIONS = (
    ("ReferencedSegmentNumber", "SegmentIdentificationSequence", "Referenced Segment Number"),
    ("ImagePositionPatient", "PlanePositionSequence", "Image Position Patient"),
)
RAS_TO_LPS = np.array([-1, -1, 1])


@dataclass(frozen=True)
class Segment:
    label: str
    category: list[bytes]
    kind: list[bytes]
    colour: tuple[int, int, int]
    """That of the pictures, in DICOM's CIELab."""
    covers: Sequence[bool]
    """By cleaned label."""


SEGMENTS = (
    Segment(
        "Right lung",
        ORGAN,
        code("3341006", "SCT", "Right lung"),
        (45761, 29808, 23959),
        [v == Side.RIGHT for v in SIDE_OF],
    ),
    Segment(
        "Left lung",
        ORGAN,
        code("44029006", "SCT", "Left lung"),
        (42287, 20059, 36476),
        [v == Side.LEFT for v in SIDE_OF],
    ),
    Segment(
        "Ground glass",
        ABNORMAL,
        code("RID28531", "RADLEX", "Ground-glass opacity"),
        (58401, 29471, 52288),
        [v == Lesion.GROUND_GLASS for v in LESION_OF],
    ),
    Segment(
        "Consolidation",
        ABNORMAL,
        code("RID43255", "RADLEX", "Consolidation"),
        (37859, 46165, 49082),
        [v == Lesion.CONSOLIDATION for v in LESION_OF],
    ),
)


def write_segmentation(
    path: Path, masks: Masks, source: Source, report: Report, study: Study
) -> Dataset:
    """Only frames that hold something are written, and they are never all in memory."""
    planes = [np.flatnonzero(masks.voxels_per_label @ segment.covers) for segment in SEGMENTS]
    geometry, organisation = masks.volume.geometry, new_uid()
    by_series = defaultdict(list)
    for instance, reference in {r.sop_instance_uid: r for r in source.references}.items():
        by_series[
            reference.series_uid if is_uid(reference.series_uid) else study.identity.series_uid
        ].append(
            item(ReferencedSOPClassUID=reference.sop_class_uid, ReferencedSOPInstanceUID=instance)
        )
    dimensions = [
        item(
            DimensionOrganizationUID=organisation,
            DimensionIndexPointer=keyword_dict[index],
            FunctionalGroupPointer=keyword_dict[group],
            DimensionDescriptionLabel=label,
        )
        for index, group, label in DIMENSIONS
    ]
    with TemporaryFile(dir=path.parent) as pixels:
        _pack_bits(
            (
                p
                for s, used in zip(SEGMENTS, planes, strict=True)
                for p in masks.planes(s.covers, used)
            ),
            pixels,
        )
        return study.write(
            path,
            pixels,
            SOPClassUID=uid.SegmentationStorage,
            Modality="SEG",
            SeriesNumber=9001,
            SeriesDescription="PANDFOG lungs and opacity (research)",
            ImageType=("DERIVED", "PRIMARY"),
            ContentLabel="LUNG_OPACITY",
            ContentDescription="",
            ContentCreatorName="",
            FrameOfReferenceUID=study.identity.frame_of_reference_uid,
            PositionReferenceIndicator=study.identity.position_reference,
            SourceImageSequence=list(chain.from_iterable(by_series.values())),
            ReferencedSeriesSequence=[
                item(SeriesInstanceUID=series, ReferencedInstanceSequence=images)
                for series, images in by_series.items()
            ],
            DimensionOrganizationSequence=[item(DimensionOrganizationUID=organisation)],
            DimensionIndexSequence=dimensions,
            SegmentationType="BINARY",
            SegmentsOverlap="YES",
            SegmentSequence=list(_descriptions(report)),
            SharedFunctionalGroupsSequence=[_shared_group(geometry)],
            PerFrameFunctionalGroupsSequence=list(_frame_groups(planes, source.references)),
            NumberOfFrames=sum(map(len, planes)),
            Rows=geometry.shape[1],
            Columns=geometry.shape[2],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            PixelRepresentation=0,
            PresentationLUTShape="IDENTITY",
            **compression_history(source.lossy),
        )


def _descriptions(report: Report) -> Iterator[bytes]:
    algorithm = item(
        AlgorithmFamilyCodeSequence=code("123110", "DCM", "Artificial Intelligence"),
        AlgorithmName=SOFTWARE,
        AlgorithmVersion=f"{release()} {report.model.sha256[:12]}",
    )
    for number, segment in enumerate(SEGMENTS, 1):
        yield item(
            SegmentNumber=number,
            SegmentLabel=segment.label,
            SegmentedPropertyCategoryCodeSequence=segment.category,
            SegmentedPropertyTypeCodeSequence=segment.kind,
            SegmentAlgorithmType="AUTOMATIC",
            SegmentAlgorithmName=SOFTWARE,
            SegmentationAlgorithmIdentificationSequence=[algorithm],
            RecommendedDisplayCIELabValue=segment.colour,
        )


def _shared_group(geometry: Geometry) -> bytes:
    step_mm, row_mm, column_mm = geometry.spacing_mm
    across, down, _ = np.array(geometry.affine)[:3, :3].T * RAS_TO_LPS
    step = decimals(
        step_mm
    )  # readers rebuild the stack from it, so it is not the source's slice thickness
    measures = item(
        PixelSpacing=decimals(row_mm, column_mm), SliceThickness=step, SpacingBetweenSlices=step
    )
    orientation = item(ImageOrientationPatient=decimals(*across / column_mm, *down / row_mm))
    return item(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[measures])


def _frame_groups(
    planes: Sequence[Indices], references: Sequence[PlaneReference]
) -> Iterator[bytes]:
    """`planes` are those of each segment."""
    order = {plane: number for number, plane in enumerate(sorted(set().union(*planes)), 1)}

    @cache
    def place(plane: int) -> dict[str, list[bytes]]:
        reference = references[plane]
        source = item(
            ReferencedSOPClassUID=reference.sop_class_uid,
            ReferencedSOPInstanceUID=reference.sop_instance_uid,
            ReferencedFrameNumber=reference.frame_number,
            SpatialLocationsPreserved="YES",
            PurposeOfReferenceCodeSequence=SOURCE_IMAGE,
        )
        return {
            "DerivationImageSequence": [
                item(SourceImageSequence=[source], DerivationCodeSequence=SEGMENTATION)
            ],
            "PlanePositionSequence": [item(ImagePositionPatient=decimals(*reference.position_mm))],
        }

    for number, used in enumerate(planes, 1):
        segment = [item(ReferencedSegmentNumber=number)]
        for plane in used:
            content = [item(DimensionIndexValues=(number, order[plane]))]
            yield item(
                FrameContentSequence=content, SegmentIdentificationSequence=segment, **place(plane)
            )


def _pack_bits(frames: Iterator[Bytes], file: IO[bytes]) -> None:
    """Frames follow one another bit by bit, so those that do not end on a byte go eight at a time."""
    for frame in frames:
        whole = np.stack([frame, *islice(frames, 7)]) if frame.size % 8 else frame
        file.write(np.packbits(whole, bitorder="little").data)
    file.write(b"\0" * (file.tell() % 2))
    file.seek(0)
