"""What a segment is, judged by the name that a user or another program gave it."""

import re
from typing import NamedTuple

from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segments import (
    CONSOLIDATION,
    EFFUSION,
    GROUND_GLASS,
    LEFT_LUNG,
    LESIONS,
    LOBES,
    LUNGS,
    RIGHT_LUNG,
)

UNSTATED = 3
"""The value of a lesion of unknown kind, and of lung or effusion whose side is not given."""
LESION_WORDS = (
    ("ground.?glass|ggo", GROUND_GLASS.value),
    ("consolid", CONSOLIDATION.value),
    ("lesion|infect|opaci|covid|pneumonia", UNSTATED),
)
LUNG_NAME = r"(?:[ _-]|lungs?|lobe|left|right|upper|middle|lower|other|healthy|normal)+"
LESION_NAME_PARTS = (
    r"\b(ground|glass|groundglass|ggos?|(consolid|lesion|infect|opaci|covid|pneumoni)[a-z]*|lungs?|"
    r"pulmonary|lobe|left|right|upper|middle|lower|and|or|mask|area|region)\b"
)
"""A lesion's name has no other words, so that a liver lesion is not taken for one of the lung."""
SYNONYMS = {
    "r|rt": "right",
    "l|lt": "left",
    **{
        f"{lobe.key[0]}{lobe.key.split('_')[1][0]}l": f"{lobe.name.lower()} lobe"
        for lobe in FIVE_LOBES
    },
    "lingula": "left upper lobe",
    "middle": "right middle",
    "crazy paving": "ggo",
    "superior": "upper",
    "inferior": "lower",
    "of|the|structure": "",
}
NEGATION = r"(?<![a-z])(non|un|not?(?![a-z])|without|free)"


class Meaning(NamedTuple):
    """The mask that a segment belongs in, and its value there."""

    mask: str
    value: int


def meanings_of(name: str) -> list[Meaning]:
    """Every mask that a segment belongs in. A lobe is part of its lung too."""
    if not (meaning := meaning_of(name)):
        return []
    words = set(_usual_words(name).split())
    lobes = [lobe for lobe in FIVE_LOBES if {*lobe.key.split("_"), "lobe"} <= words]
    is_lobe = meaning.mask == LUNGS and len(lobes) == 1
    return [meaning, Meaning(LOBES, lobes[0].value)] if is_lobe else [meaning]


def _usual_words(name: str) -> str:
    words = re.sub(r"[\W_]+", " ", name.casefold())
    for pattern, usual in SYNONYMS.items():
        words = re.sub(rf"\b(?:{pattern})\b", usual, words)
    return words


def meaning_of(name: str) -> Meaning | None:
    """Recognise a lung or a part of one, a lesion or an effusion. Anything else gives None."""
    words = _usual_words(name)
    if re.search(NEGATION, words):
        return None
    sides = {"right": RIGHT_LUNG.value, "left": LEFT_LUNG.value}
    named = [value for pattern, value in sides.items() if re.search(pattern, words)]
    side = named[0] if len(named) == 1 else UNSTATED
    if re.fullmatch(r"(?:[ -]|pleural|effusions?|left|right)+", words) and "effusion" in words:
        return Meaning(EFFUSION, side)
    kinds = [value for pattern, value in LESION_WORDS if re.search(pattern, words)]
    if kinds and not re.search("[a-z]", re.sub(LESION_NAME_PARTS, "", words)):
        is_mixed = {GROUND_GLASS.value, CONSOLIDATION.value} <= set(kinds)
        return Meaning(LESIONS, UNSTATED if is_mixed else kinds[0])
    if re.fullmatch(LUNG_NAME, words) and re.search("lung|lobe", words):
        return Meaning(LUNGS, side)
    return None
