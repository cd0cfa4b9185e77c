"""Cutting a scan into slabs, and labelling all of them in this process."""

from collections.abc import Iterable, Iterator

import numpy as np

from pandfog.image.arrays import Bytes, Slices
from pandfog.image.grid import Grid
from pandfog.inference.anatomy import Anatomy
from pandfog.inference.bundle import Bundle
from pandfog.inference.runtime import infer_slab
from pandfog.inference.slab import Slab, slab_ranges


def slabs_of(images: Slices, grid: Grid, anatomy: Anatomy | None) -> Iterator[Slab]:
    """Cut a scan on its grid into slabs, each with its part of the anatomy if that is given."""
    guide = anatomy.guide(grid.shape) if anatomy else None
    for span in slab_ranges(len(images)):
        slices = np.stack([images[z] for z in grid.with_context(span.start, span.stop).tolist()])
        yield Slab(slices, grid.context, None if guide is None else guide[span.start : span.stop])


def label_slabs(slabs: Iterable[Slab], bundle: Bundle, out: Bytes) -> Bytes:
    """Fill `out` with the labels of all of a scan's slabs, and return it."""
    for span, slab in zip(slab_ranges(len(out)), slabs, strict=True):
        out[span.start : span.stop] = infer_slab(slab, bundle)
    return out
