"""From a network's labels to the outline that is measured, with a second opinion if in doubt.

A network that is not guided sees a few slices at a time. It leaves out airless lung, misses even
ground glass, and takes pleural fluid for consolidation. The anatomy and the scan's densities show
such faults, and the bundle's guided network then labels the scan afresh.
"""

from typing import NamedTuple

from pandfog.analysis.cleanup import to_segmentation
from pandfog.analysis.doubts import Doubt, find_doubts
from pandfog.image.arrays import Bytes, Slices
from pandfog.image.grid import Grid
from pandfog.image.segmentation import Segmentation
from pandfog.image.volume import Geometry
from pandfog.inference.anatomy import Anatomy
from pandfog.inference.bundle import Bundle
from pandfog.inference.labelling import label_slabs, slabs_of
from pandfog.inference.runtime import check_lesion_network

SECOND_OPINION = "The first outline was in doubt, so a second network outlined the scan again."


class Outline(NamedTuple):
    """A cleaned segmentation, and what speaks against it."""

    segmentation: Segmentation
    exposed_share: float
    """The share of the lungs' outline that has no chest wall round it."""
    doubts: list[Doubt]


def outline_of(
    labels: Bytes,
    images: Slices,
    grid: Grid,
    geometry: Geometry,
    bundle: Bundle,
    anatomy: Anatomy | None,
) -> Outline:
    """Clean up the labels in place, and replace them by the second opinion if they are in doubt."""
    manifest = bundle.manifest
    segmentation, exposed_share = to_segmentation(labels, images, grid, geometry, manifest, anatomy)
    doubts = find_doubts(segmentation, images, manifest.preprocessing, anatomy)
    # In a chest that looks mirrored or turned, the anatomy is no safe guide.
    has_guide = anatomy and not (anatomy.pose and anatomy.pose.is_turned)
    if not (doubts and has_guide and (second := bundle.second_opinion)):
        return Outline(segmentation, exposed_share, doubts)
    check_lesion_network(second)
    label_slabs(slabs_of(images, grid, anatomy), second, labels)
    again = outline_of(labels, images, grid, geometry, second, anatomy)
    flag = Doubt(reason=SECOND_OPINION, slices=doubts[0].slices)
    return again._replace(doubts=[*again.doubts, flag])
