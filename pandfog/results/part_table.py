"""The table of lobes and lungs, with their densities, as the page and the picture show it."""

from pandfog.analysis.measurements import LungFigures
from pandfog.results.report import Report
from pandfog.results.wording import involvement, millilitres, whole_number

HEADINGS = (
    "Involved",
    "Score",
    "Volume, ml",
    "Mean HU",
    "Well aerated, %",
    "Below -950 HU, %",
    "Peripheral, %",
)


def part_rows(report: Report) -> dict[str, list[str]]:
    """The cells under `HEADINGS` for each lobe, if there are any, and for each lung."""

    def cells(part: LungFigures, score: int | None) -> list[str]:
        shares = part.well_aerated_percent, part.low_attenuation_percent, part.peripheral_percent
        volume, densities = millilitres(part.volume_ml), map(whole_number, (part.mean_hu, *shares))
        return [involvement(part), whole_number(score), volume, *densities]

    lobes, lungs = report.lobes.named() if report.lobes else {}, report.lungs
    return {f"{name} lobe": cells(lobe, lobe.score) for name, lobe in lobes.items()} | {
        name: cells(lung, report.severity.ct_score if lung is lungs.total else None)
        for name, lung in lungs.named().items()
    }
