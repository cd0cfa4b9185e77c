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
    """Volumes get at least half of the places, which single slices would otherwise take."""
    ranked = sorted(
        (
            (score.as_row(), score)
            for score in scores
            if score.picture and score.as_row()["lesion_dice"] is not None
        ),
        key=lambda case: float(str(case[0]["lesion_dice"])),
    )
    volumes, slices = (
        [case for case in ranked if (case[1].slices > 1) == many] for many in (True, False)
    )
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
