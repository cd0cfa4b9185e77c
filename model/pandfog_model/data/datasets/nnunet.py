"""nnU-Net's raw layout, version 1 or 2. The names of its labels say what they are."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pandfog.errors import SettingsError
from pandfog.image.segment_names import LESION_WORDS, LUNG_NAME, NEGATION
from pandfog.image.segments import LESION_KINDS
from pandfog.scans.volumes import read_volume_file
from pandfog_model.data.datasets import case
from pandfog_model.data.manifest import UNKNOWN_KIND, LabelledScan

OTHER_WORDS = "background|effusion"


def cases(root: Path) -> Iterator[case.Case]:
    """Yield the labelled cases of each nnU-Net data set under `root`. Each set is one site."""
    for description in sorted(root.rglob("dataset.json")):
        folder = description.parent
        if not (folder / "labelsTr").is_dir():
            continue
        kinds, lungs = _labels(description)
        images = {
            case.stem(path).removesuffix("_0000"): path for path in case.niftis(folder / "imagesTr")
        }
        for mask in case.niftis(folder / "labelsTr"):
            name = case.stem(mask)
            if name not in images:
                raise SettingsError(
                    f"{mask} has no image {name}_0000 in imagesTr", "Add it, or remove the mask."
                )
            yield case.Case(
                folder.resolve().name, name, name, partial(_load, images[name], mask, kinds, lungs)
            )


def _load(image: Path, mask: Path, kinds: dict[int, int], lungs: set[int]) -> LabelledScan:
    volume = read_volume_file(image)
    lesion = case.on_grid_of(volume, mask, kinds) if any(kinds.values()) else None
    is_lung = {value: int(value in lungs or kind > 0) for value, kind in kinds.items()}
    return LabelledScan(volume, lesion, case.on_grid_of(volume, mask, is_lung) if lungs else None)


def _labels(description: Path) -> tuple[dict[int, int], set[int]]:
    """Return the kind of lesion of each label value, and the values that mean healthy lung."""
    try:
        pairs = json.loads(description.read_bytes())["labels"].items()
        # Version 1 maps numbers to names, and version 2 maps names to numbers.
        numbered = [(k, v) if k.isdigit() else (v, k) for k, v in pairs]
        named = {int(value): str(name) for value, name in numbered}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SettingsError(
            f"{description} has no labels that can be read", "Give each name one number."
        ) from error
    kinds, lungs = {0: 0}, set()
    for value, name in named.items():
        meant = [kind for words, kind in LESION_WORDS if re.search(words, name, re.IGNORECASE)]
        kinds[value] = (
            UNKNOWN_KIND
            if meant[:2] == [kind.value for kind in LESION_KINDS]
            else meant[0]
            if meant
            else 0
        )
        if re.search(NEGATION, name, re.IGNORECASE) or not (
            meant or re.search(OTHER_WORDS, name, re.IGNORECASE)
        ):
            if not re.fullmatch(LUNG_NAME, name, re.IGNORECASE):
                raise SettingsError(
                    f"{description}: what the label '{name}' means is unknown",
                    "Name it ground glass, consolidation, lesion, lung, effusion or background.",
                )
            lungs.add(value)
    return kinds, lungs
