"""How names, dates and figures are shown to people."""

import re
from collections.abc import Iterable

from pandfog.analysis.measurements import LungFigures
from pandfog.errors import one_line
from pandfog.image.segments import Origin

WITHHELD = "withheld"
FORMULA_STARTS = ("=", "+", "-", "@")
TOO_SHORT = "The lungs are too short to tell their lobes. Those in the lobe mask are a guess."


def iso_date(dicom_date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", dicom_date)


def person(dicom_name: str) -> str:
    """Format a DICOM person name as "Family, Given Middle"."""
    family, *others = dicom_name.split("^")
    return ", ".join(filter(None, (family, " ".join(filter(None, others)))))


def given_masks(names: Iterable[str]) -> str:
    """Say which masks are the user's own."""
    return f"Given masks: {', '.join(sorted(names))}. The model made any others."


def about_lobes(origin: Origin, dice: float | None, is_sound: bool) -> str:
    """Say whether the lobes are estimated, and how closely."""
    if origin == "edited":
        return "The lobes are estimated, and a reader has edited them."
    if origin == "given":
        return "The lobes were given, except where a warning says otherwise."
    if not is_sound:
        return "The lobes are estimated. In this scan they may be far off, and any score with them."
    if dice is None:
        return "The lobes are estimated, and it is not known how closely."
    return (
        f"The lobes are estimated. In other patients, estimates overlap the true lobes by "
        f"{int(dice)} % (Dice) on average, and the middle lobe by less."
    )


def rounded(value: float | None, decimals: int = 0) -> str:
    """Format a density or a share, or a dash if there is none."""
    return "-" if value is None else f"{value:z.{decimals}f}"


def percent(value: float | None) -> str:
    """Format a percentage with one decimal.

    It is truncated, not rounded, so that 24.96 does not read 25.0 beside the grade for under 25.
    """
    return "not found" if value is None else f"{f'{value:.2f}'[:-1]} %"


def involvement(lung: LungFigures) -> str:
    """Format a lung's involved percentage, or say why it has none."""
    return WITHHELD if lung.volume_ml is None else percent(lung.involved_percent)


def likely_range(lung: LungFigures) -> str:
    """Format the range of a lung's involved percentage, or return nothing if it has none."""
    return "{:g} to {:g} %".format(*ends) if (ends := lung.involved_range_percent) else ""


def millilitres(value: float | None) -> str:
    """Format a volume, with a decimal only below 10 ml."""
    if value is None:
        return WITHHELD
    return f"{value:.1f}" if 0 < value < 10 else f"{value:.0f}"


def as_cell(cell: str) -> str:
    """Escape a cell so that a spreadsheet does not run it as a formula.

    A formula may also start after a semicolon, which some spreadsheets take for a separator.
    """
    cell = one_line(cell)
    for start in FORMULA_STARTS:
        cell = cell.replace(f";{start}", f";'{start}")
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
