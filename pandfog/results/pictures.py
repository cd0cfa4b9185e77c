"""Slices with overlays, shown as radiologists expect: the patient's right on the left."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from pandfog.image.arrays import Bytes, Mask, inner
from pandfog.image.labels import LEFT_BIT, LESION_OF, SIDE_OF, Lesion, Side, Tissue
from pandfog.image.masks import Masks
from pandfog.inference.preprocessing import Preprocessing

# Okabe and Ito's colours, which colour-blind readers can tell apart.
SIDE_COLOURS = {Side.RIGHT: (86, 180, 233), Side.LEFT: (0, 178, 130)}
LESION_COLOURS = {Lesion.GROUND_GLASS: (240, 228, 66), Lesion.CONSOLIDATION: (235, 94, 20)}
LEGEND = {
    "Right lung": SIDE_COLOURS[Side.RIGHT],
    "Left lung": SIDE_COLOURS[Side.LEFT],
    "Ground glass": LESION_COLOURS[Lesion.GROUND_GLASS],
    "Consolidation": LESION_COLOURS[Lesion.CONSOLIDATION],
}
TINT = 0.22
KEY_SLICES = 6
WIDTH = 480
SHORTEST_CORONAL_MM = 60


@dataclass(frozen=True)
class Picture:
    image: Image.Image
    caption: str


def key_slices(masks: Masks, settings: Preprocessing) -> list[Picture]:
    """From apex to base, the slice with the most opacity in each of six bands; the middle one where there is none."""
    with_lung = np.flatnonzero(masks.labels.any(axis=(1, 2)))
    pictures = []
    for band in np.array_split(with_lung[::-1], min(KEY_SLICES, len(with_lung))):
        opacity = [np.count_nonzero(_opaque(masks.labels[z])) for z in band]
        chosen = band[np.argmax(opacity)] if any(opacity) else band[len(band) // 2]
        pictures.append(
            _axial(masks, settings, masks.grid.seen(int(chosen), masks.volume, settings)[0])
        )
    return pictures


def coronal(masks: Masks, images: Bytes) -> Picture | None:
    """The plane with the most lung and opacity; None for a scan too short to show one."""
    slices, rows, columns = images.shape
    step_mm, _, column_mm = masks.grid.spacing_mm
    if slices * step_mm < SHORTEST_CORONAL_MM:
        return None
    planes = [masks.labels[:, row] for row in range(0, rows, 2)]
    row = 2 * int(
        np.argmax([np.count_nonzero(p) + 3 * np.count_nonzero(_opaque(p)) for p in planes])
    )
    aspect = slices * step_mm / (columns * column_mm)
    return Picture(_overlay(images[::-1, row], masks.labels[::-1, row], aspect), "Coronal view")


def _opaque(labels: Bytes) -> Mask:
    return labels & (LEFT_BIT - 1) >= Tissue.GROUND_GLASS.value


def _axial(masks: Masks, settings: Preprocessing, index: int) -> Picture:
    left, top, right, bottom = masks.grid.box
    slices = masks.volume.geometry.axial_shape[0]
    _, row_mm, column_mm = masks.volume.geometry.axial_spacing_mm
    grey = settings.to_grey(masks.volume.axial(index)[top:bottom, left:right])
    image = _overlay(
        grey,
        masks.labels[index // masks.grid.group],
        (bottom - top) * row_mm / ((right - left) * column_mm),
    )
    return Picture(image, f"Slice {slices - index} of {slices}, from the head")


def _overlay(grey: Bytes, labels: Bytes, aspect: float) -> Image.Image:
    size = round(WIDTH / max(1, aspect / 2)), max(1, round(WIDTH * min(aspect, 2)))
    picture = np.array(Image.fromarray(grey).resize(size, Image.Resampling.BICUBIC).convert("RGB"))
    for values, colours, tint in ((SIDE_OF, SIDE_COLOURS, 0), (LESION_OF, LESION_COLOURS, TINT)):
        mask = np.array(values, np.uint8).take(labels)
        for value, colour in colours.items():
            if (coarse := mask == value).any():
                smooth = Image.fromarray(coarse * np.uint8(255)).resize(
                    size, Image.Resampling.BILINEAR
                )
                paint(picture, np.asarray(smooth) > 127, colour, tint)
    return Image.fromarray(picture)


def paint(picture: Bytes, region: Mask, colour: tuple[int, int, int], tint: float) -> None:
    if tint:
        picture[region] = picture[region] * (1 - tint) + np.multiply(colour, tint)
    picture[outline(region)] = colour


def outline(region: Mask) -> Mask:
    return region & ~inner(region)
