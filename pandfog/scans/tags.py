"""The values of DICOM tags.

A series repeats nearly all of them in every file, so each is converted only once.
"""

import math
from functools import cache, lru_cache
from typing import Any, cast

from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.multival import ConstrainedList
from pydicom.tag import BaseTag, Tag
from pydicom.values import convert_value

LONGEST_KEPT_BYTES = 256
PLAIN_VRS = {"CS", "DA", "DS", "IS", "LO", "PN", "SH", "UI", "US"}


def values(dataset: Dataset, keyword: str) -> tuple[Any, ...]:
    """All values of a tag, or none where it is absent or empty."""
    tag, usual_vr = _entry(keyword)
    # The element as it was read. `get_item` would give it too, but takes longer than all the rest.
    raw = cast(Any, dataset.items()).mapping.get(tag)
    if raw is None:
        return ()
    if usual_vr == "DS" and isinstance(raw, RawDataElement) and raw.value and b"," in raw.value:
        # Software in many locales writes a decimal comma. A comma can mean nothing else here,
        # since values are separated by backslashes.
        return _converted(tag, usual_vr, raw.value.replace(b",", b"."), raw.is_little_endian)
    if isinstance(raw, RawDataElement) and raw.VR in (usual_vr, None) and usual_vr in PLAIN_VRS:
        short = raw.value if raw.value and len(raw.value) <= LONGEST_KEPT_BYTES else None
        if short and (kept := _converted(tag, usual_vr, short, raw.is_little_endian)):
            return kept
    return _many(dataset[tag].value)


def text(dataset: Dataset, keyword: str) -> str:
    """A tag's values as one string, separated by backslashes."""
    return "\\".join(map(str, values(dataset, keyword))).strip()


def number(dataset: Dataset, keyword: str) -> float:
    """The number in an optional tag, or 0 where it is absent or garbled."""
    try:
        (value,) = map(float, values(dataset, keyword))
    except ValueError, TypeError:
        return 0.0
    return value if math.isfinite(value) else 0.0


def single(dataset: Dataset, keyword: str) -> Any:
    """A tag's one value, or None if it has none. Raises `ValueError` if it has several."""
    (value,) = values(dataset, keyword) or (None,)
    return value


@cache
def _entry(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword)


@lru_cache(maxsize=256)
def _converted(tag: BaseTag, vr: str, value: bytes, little_endian: bool) -> tuple[Any, ...]:
    """Convert a raw value. The result is empty for text that depends on the character set."""
    if vr != "US" and (not value.isascii() or b"\x1b" in value):
        return ()
    return _many(
        convert_value(vr, RawDataElement(tag, vr, len(value), value, 0, False, little_endian))
    )


def _many(value: Any) -> tuple[Any, ...]:
    if isinstance(value, ConstrainedList | list):
        return tuple(value)
    return () if value is None or value == "" else (value,)
