"""Reading a chest X-ray from DICOM, PNG or JPEG, in the same way for training and `classify`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pydicom.pixels.processing import apply_modality_lut, apply_voi_lut

from pandfog.errors import NotAScanError, ScanTooLargeError, UnsuitableScanError
from pandfog.image.arrays import Bytes, Floats
from pandfog.scans.archives import Member
from pandfog.scans.headers import CT_CLASSES, damage_named, looks_like_dicom, read_dataset
from pandfog.scans.members import file_member
from pandfog.scans.pixels import decode_file
from pandfog.scans.tags import text
from pandfog.scans.volume_files import format_of

MAX_PIXELS = 64_000_000
MODALITIES = ("CR", "DX", "RG", "XR", "OT", "")
STRETCH_PERCENT = (0.5, 99.5)
FIX = "Give one chest X-ray, as a DICOM, PNG or JPEG file. `pandfog segment` measures a CT."


@dataclass(frozen=True)
class Radiograph:
    """A chest X-ray as a classifier takes it, with warnings from its header."""

    grey: Bytes
    """A square image with bone bright, stretched to 0..255 to hide its format and bit depth."""
    warnings: tuple[str, ...]


def read_radiograph(path: Path, side: int) -> Radiograph:
    """Read a radiograph, and resize it to a square of `side` pixels."""
    if not path.is_file() or format_of(path.name):
        raise NotAScanError(
            f"{path} is {'a folder' if path.is_dir() else 'a volume'}, not a radiograph", FIX
        )
    member = file_member(path, str(path))
    with damage_named(member):
        with member.open() as file:
            is_dicom = looks_like_dicom(file, member)
        values, warnings = _from_dicom(member) if is_dicom else (_from_picture(member), ())
    small = np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.BILINEAR))
    low, high = np.percentile(small, STRETCH_PERCENT)
    if not low < high:
        raise UnsuitableScanError(f"{path} is blank", FIX)
    return Radiograph(np.rint(np.interp(small, (low, high), (0, 255))).astype(np.uint8), warnings)


def network_image(grey: Bytes | Floats) -> Floats:
    """Scale grey values to -1..1, and add a last axis of one channel."""
    return np.asarray(grey[..., None] / 127.5 - 1, np.float32)


def _from_dicom(member: Member) -> tuple[Floats, tuple[str, ...]]:
    """Return the pixels as a viewer would show them, and warnings about the body part and view."""
    with member.open() as file:
        header = read_dataset(file, member, pixels=False)
    modality = (
        "CT" if text(header, "SOPClassUID") in CT_CLASSES else text(header, "Modality").upper()
    )
    if modality not in MODALITIES:
        raise UnsuitableScanError(f"{member.name} is {modality}, not a radiograph", FIX)
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise UnsuitableScanError(f"{member.name} holds several frames", FIX)
    _require_size(member, header.Rows * header.Columns)
    dataset, stored = decode_file(member)
    shown = (
        stored.mean(axis=2)
        if stored.ndim == 3
        else apply_voi_lut(apply_modality_lut(stored, dataset), dataset)
    )
    sign = -1 if dataset.PhotometricInterpretation == "MONOCHROME1" else 1
    part, view = (text(header, keyword).upper() for keyword in ("BodyPartExamined", "ViewPosition"))
    doubts = []
    if part and not any(word in part for word in ("CHEST", "THORA", "LUNG")):
        doubts.append(
            f"Its header says that it shows {part}. For anything but a chest, "
            "these figures mean nothing."
        )
    if view in ("LL", "RL", "LAT", "LATERAL"):
        doubts.append("Its header says that it is a lateral view.")
    return sign * shown.astype(np.float32), tuple(doubts)


def _from_picture(member: Member) -> Floats:
    try:
        with member.open() as file, Image.open(file, formats=("PNG", "JPEG")) as picture:
            _require_size(member, picture.width * picture.height)
            return np.asarray(ImageOps.exif_transpose(picture).convert("F"))
    except Image.DecompressionBombError as error:
        raise _too_large(member) from error
    except UnidentifiedImageError as error:
        raise NotAScanError(f"{member.name} is not DICOM, PNG or JPEG", FIX) from error


def _require_size(member: Member, pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise _too_large(member)


def _too_large(member: Member) -> ScanTooLargeError:
    return ScanTooLargeError(f"{member.name} has over {MAX_PIXELS:,} pixels", "Export it smaller.")
