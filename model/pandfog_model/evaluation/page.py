"""A page of the scans that a model gets most wrong."""

from collections.abc import Sequence

from pandfog.inference.bundle import Bundle
from pandfog.results.html import render
from pandfog.results.pictures import jpeg
from pandfog_model.evaluation.pictures import COLOURS
from pandfog_model.evaluation.scores import Score
from pandfog_model.evaluation.summary import Summary

CASES = 12


def worst_cases(scores: Sequence[Score], summaries: Sequence[Summary], bundle: Bundle) -> str:
    """Render an HTML page of the summaries and of the scans with the lowest lesion Dice.

    Volumes get at least half of the places, which single slices would otherwise take.
    """
    pictured = [(score.as_row(), score) for score in scores if score.picture]
    ranked = sorted(
        (case for case in pictured if case[0]["lesion_dice"] is not None),
        key=lambda case: float(str(case[0]["lesion_dice"])),
    )
    volumes = [(row, score) for row, score in ranked if score.slices > 1]
    slices = [(row, score) for row, score in ranked if score.slices <= 1]
    cases = [*volumes[: max(CASES // 2, CASES - len(slices))], *slices][:CASES]
    shown = [(row, jpeg(score.picture)) for row, score in cases if score.picture]
    return render(
        "evaluation.html",
        package="pandfog_model.evaluation",
        cases=shown,
        summaries=summaries,
        bundle=bundle,
        colours=COLOURS,
    )
