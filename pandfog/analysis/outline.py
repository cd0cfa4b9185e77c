"""From a network's labels to the outline that is measured, with a second opinion if in doubt.

A network that is not guided sees a few slices at a time. It leaves out airless lung, misses even
ground glass, and takes pleural fluid for consolidation. The anatomy and the scan's densities show
such faults, and the bundle's guided network then labels the scan afresh.
"""

from typing import NamedTuple

from pandfog.analysis.cleanup import to_segmentation
from pandfog.analysis.doubts import Doubt, Examination, examine
from pandfog.image.arrays import Bytes, Slices
from pandfog.image.grid import Grid
from pandfog.image.segmentation import Segmentation
from pandfog.image.volume import Geometry
from pandfog.inference.anatomy import Anatomy
from pandfog.inference.bundle import Bundle, Manifest
from pandfog.inference.labelling import label_slabs, slabs_of
from pandfog.inference.runtime import check_lesion_network

SECOND_OPINION = "A second network outlined the scan again, after this doubt about the first:"
EXPIRATION = "The lungs are hazy throughout, and what is marked may be due to expiration."
FAR_MORE = 0.1
"""How much more of such lungs the second opinion may mark before the grade is withheld."""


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

    def cleaned(manifest: Manifest) -> tuple[Outline, Examination]:
        segmentation, exposed = to_segmentation(labels, images, grid, geometry, manifest, anatomy)
        found = examine(segmentation, images, manifest.preprocessing, anatomy)
        return Outline(segmentation, exposed, found.doubts), found

    outline, first = cleaned(bundle.manifest)
    # The guided network would take a healthy chest in expiration for ground glass throughout.
    causes = [doubt for doubt in first.doubts if doubt not in first.of_breath]
    # In a chest that looks mirrored or turned, the anatomy is no safe guide.
    has_guide = anatomy and not (anatomy.pose and anatomy.pose.is_turned)
    if not (causes and has_guide and (guided := bundle.second_opinion)):
        return outline
    check_lesion_network(guided)
    label_slabs(slabs_of(images, grid, anatomy), guided, labels)
    outline, second = cleaned(guided.manifest)
    flags = [Doubt(reason=f"{SECOND_OPINION} {causes[0].reason}", slices=causes[0].slices)]
    if first.of_breath and second.involved_share - first.involved_share > FAR_MORE:
        flags += [Doubt(reason=EXPIRATION, slices=first.of_breath[0].slices, withholds_grade=True)]
    return outline._replace(doubts=[*outline.doubts, *flags])
