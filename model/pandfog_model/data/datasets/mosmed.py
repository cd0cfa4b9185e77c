"""MosMedData COVID19_1110. Only the 50 studies with masks are of use."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pandfog.errors import SettingsError
from pandfog_model.data.datasets import case
from pandfog_model.data.manifest import UNKNOWN_KIND


def cases(root: Path) -> Iterator[case.Case]:
    """Yield each study under `root` that has a mask."""
    files = {case.stem(path): path for path in case.niftis(root) if path.name.startswith("study_")}
    for name, mask in files.items():
        if name.endswith("_mask"):
            study = name.removesuffix("_mask")
            if study not in files:
                raise SettingsError(
                    f"{mask} has no {study} beside it",
                    "Give the folder that holds masks and studies.",
                )
            yield case.Case(
                "mosmed",
                study,
                study,
                partial(case.with_masks, files[study], mask, {0: 0, 1: UNKNOWN_KIND}),
            )
