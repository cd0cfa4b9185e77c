"""A diagram of the five lobes, seen from the front, which pages and pictures both draw."""

from typing import NamedTuple

import numpy as np

from pandfog.analysis.measurements import Lobes
from pandfog.analysis.severity import score_of

Point = tuple[int, int]
OUTLINES: dict[str, list[Point]] = {
    "right_upper": [(70, 4), (84, 9), (88, 30), (88, 60), (20, 60), (28, 38), (48, 13)],
    "right_middle": [(19, 63), (88, 63), (88, 118), (14, 82)],
    "right_lower": [(13, 85), (88, 122), (86, 142), (45, 148), (4, 166), (5, 125)],
    "left_upper": [(130, 4), (152, 13), (172, 38), (186, 80), (128, 112), (112, 80), (114, 10)],
    "left_lower": [(187, 84), (195, 125), (196, 166), (162, 150), (136, 146), (129, 116)],
}
"""In a field of 200 by 170, with the patient's right on the left."""
SHADES = ("#e4e9ee", "#fdf0c0", "#fcd982", "#f9b357", "#f08a3c", "#e2633a")
"""One for each score. Black text can be read on all of them."""


class Shape(NamedTuple):
    """One lobe of the diagram, with its involvement written in its middle."""

    outline: list[Point]
    shade: str
    middle: Point
    text: str


def lobe_shapes(lobes: Lobes) -> list[Shape]:
    """Shade each lobe by its involvement. A lobe that is missing is left out."""
    shapes = []
    for key, lobe in lobes:
        if (percent := lobe.involved_percent) is not None:
            across, down = np.mean(OUTLINES[key], axis=0).astype(int).tolist()
            text = f"{int(percent) if percent >= 1 else int(10 * percent) / 10:g} %"
            shapes.append(Shape(OUTLINES[key], SHADES[score_of(percent)], (across, down), text))
    return shapes
