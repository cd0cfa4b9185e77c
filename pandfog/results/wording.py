"""How names, dates and figures are shown to people."""

import re


def iso_date(dicom_date: str) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", dicom_date)


def person(dicom_name: str) -> str:
    """Format a DICOM person name as "Family, Given Middle"."""
    family, *others = dicom_name.split("^")
    return ", ".join(filter(None, (family, " ".join(filter(None, others)))))


def percent(value: float | None) -> str:
    """Format a percentage with one decimal.

    It is truncated, not rounded, so that 24.96 does not read 25.0 beside the grade for under 25.
    """
    return "not found" if value is None else f"{f'{value:.2f}'[:-1]} %"


def millilitres(value: float) -> str:
    """Format a volume, with a decimal only below 10 ml."""
    return f"{value:.1f}" if 0 < value < 10 else f"{value:.0f}"
