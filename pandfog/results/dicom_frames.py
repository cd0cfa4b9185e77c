"""A segmentation's per-frame sequences, encoded directly.

There are thousands of small nested items, most of them repeats. Built and written as pydicom data sets, they take
longer than all the rest of the object.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import cache

from pydicom.dataelem import DataElement, RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import ItemTag, Tag

from pandfog.results.dicom_study import decimals, unchecked
from pandfog.source import PlaneReference


def per_frame_groups(frames: Sequence[tuple[int, int]], references: Sequence[PlaneReference]) -> RawDataElement:
    """For frames given as (segment number, plane)."""
    used = sorted({plane for _, plane in frames})
    places = {plane: (order, *_place(references[plane])) for order, plane in enumerate(used, 1)}

    def group(number: int, plane: int) -> bytes:
        order, derivation, position = places[plane]
        content = _sequence("FrameContentSequence", _element("DimensionIndexValues", [number, order]))
        return derivation + content + position + _segment(number)

    return raw_sequence("PerFrameFunctionalGroupsSequence", (group(*frame) for frame in frames))


def refer_to(reference: PlaneReference) -> bytes:
    sop_class = _element("ReferencedSOPClassUID", reference.sop_class_uid)
    return sop_class + _element("ReferencedSOPInstanceUID", reference.sop_instance_uid)


def raw_sequence(keyword: str, items: Iterable[bytes]) -> RawDataElement:
    """Each item is its elements in tag order, in Explicit VR Little Endian."""
    value = b"".join(struct.pack("<HHI", ItemTag.group, ItemTag.element, len(item)) + item for item in items)
    return RawDataElement(Tag(keyword), "SQ", len(value), value, 0, False, True)


def _place(reference: PlaneReference) -> tuple[bytes, bytes]:
    source = refer_to(reference)
    source += _element("ReferencedFrameNumber", reference.frame_number) if reference.frame_number else b""
    source += _element("SpatialLocationsPreserved", "YES")
    source += _code("PurposeOfReferenceCodeSequence", "121322", "Source image for image processing operation")
    derived = _sequence("SourceImageSequence", source) + _code("DerivationCodeSequence", "113076", "Segmentation")
    position = _element("ImagePositionPatient", decimals(*reference.position_mm))
    return _sequence("DerivationImageSequence", derived), _sequence("PlanePositionSequence", position)


@cache
def _segment(number: int) -> bytes:
    return _sequence("SegmentIdentificationSequence", _element("ReferencedSegmentNumber", number))


@cache
def _code(keyword: str, value: str, meaning: str) -> bytes:
    parts = ("CodeValue", value), ("CodingSchemeDesignator", "DCM"), ("CodeMeaning", meaning)
    return _sequence(keyword, b"".join(_element(*part) for part in parts))


def _sequence(keyword: str, item: bytes) -> bytes:
    return _encoded(raw_sequence(keyword, [item]))


def _element(keyword: str, value: object) -> bytes:
    return _encoded(unchecked(keyword, value))


def _encoded(element: DataElement | RawDataElement) -> bytes:
    buffer = DicomBytesIO()
    buffer.is_little_endian, buffer.is_implicit_VR = True, False
    write_data_element(buffer, element)
    return buffer.getvalue()
