"""The table of lobes and lungs, with their densities, as the page and the picture show it."""

from pandfog.analysis.densities import LOW_ATTENUATION_BELOW_HU
from pandfog.analysis.measurements import LungFigures
from pandfog.analysis.severity import score_of
from pandfog.results.report import Report
from pandfog.results.wording import involvement, millilitres, rounded

HEADINGS = (
    "Involved",
    "Score",
    "Volume, ml",
    "Mean HU",
    "Well aerated, %",
    f"Below {LOW_ATTENUATION_BELOW_HU} HU, %",
    "Peripheral, %",
)


def part_rows(report: Report) -> dict[str, list[str]]:
    """The cells under `HEADINGS` for each lobe, if there are any, and for each lung."""

    def cells(part: LungFigures, score: int | None) -> list[str]:
        # Where the opacity is too little to count, its place means nothing.
        peripheral = part.peripheral_percent if score_of(part.involved_percent or 0) else None
        return [
            involvement(part),
            rounded(score),
            millilitres(part.volume_ml),
            rounded(part.mean_hu),
            rounded(part.well_aerated_percent),
            rounded(part.low_attenuation_percent, 1),
            rounded(peripheral),
        ]

    lobes, lungs = report.lobes.named() if report.lobes else {}, report.lungs
    return {f"{name} lobe": cells(lobe, lobe.score) for name, lobe in lobes.items()} | {
        name: cells(lung, report.severity.ct_score if lung is lungs.total else None)
        for name, lung in lungs.named().items()
    }
