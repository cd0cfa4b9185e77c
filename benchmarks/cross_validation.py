"""Cross-validate the `compact` recipe on the `train` patients, to calibrate the reports' range.

    python benchmarks/cross_validation.py FOLDER [--folds 3] [--steps 2600]

Each patient is scored by the one model that has not seen them, and `test` is never opened. Runs are
kept in FOLDER, and a second call resumes them.
"""

import argparse
from itertools import cycle
from pathlib import Path

import jax
import numpy as np

from all_labels import all_rows
from builders.scans import EVALUATION_MODEL, SHARED_DATA
from pandfog.inference.bundle import load_bundle
from pandfog.pipeline import segment
from pandfog.process.memory import keep_freed_memory
from pandfog_model.data.manifest import read_manifest, write_manifest
from pandfog_model.evaluation.scores import score_all
from pandfog_model.evaluation.summary import summarise
from pandfog_model.export.bundle import export
from pandfog_model.recipe import load_recipe
from pandfog_model.training.checkpoint import load_checkpoint
from pandfog_model.training.loop import train

SHOWN = ("lesion_dice", "lung_dice", "involved_error", "spread", "effusion_dice")
SHOWN += ("slice_sensitivity", "slice_specificity")


def held_out_scores(folder, records, held_out, recipe):
    """Train without some patients, and score them."""
    folder.mkdir(parents=True, exist_ok=True)
    trained, scored, model = (folder / name for name in ("train.csv", "val.csv", "model.zip"))
    write_manifest(trained, [r for r in records if r["patient"] not in held_out])
    write_manifest(scored, [r | {"split": "val"} for r in records if r["patient"] in held_out])
    if not model.exists():
        # The teacher has seen every fold. It only stands in for masks that are missing.
        train(trained, recipe, folder, teacher=load_bundle(EVALUATION_MODEL))
        model.write_bytes(export(*load_checkpoint(folder)).content)
    rows, bundle = read_manifest(scored), load_bundle(model)
    for row in rows:
        if row.slices and row.load().is_marked_clear:
            total = segment(row.image, model=bundle).report.lungs.total
            print(f"{row.image.name:28} is clear, and measures {total.involved_percent} %")
    return list(score_all(rows, [bundle]))


def show(name, measures):
    known = (key for key in SHOWN if np.isfinite(measures.get(key, np.nan)))
    print(f"{name:28}", ", ".join(f"{key} {measures[key]:.2f}" for key in known), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2600)
    options = parser.parse_args()
    keep_freed_memory()
    jax.config.update("jax_compilation_cache_dir", str(options.folder / "compiled"))
    records = [r for r in all_rows(SHARED_DATA, "evaluate") if r["split"] == "train"]
    patients = [patient for _, patient in sorted({(r["site"], r["patient"]) for r in records})]
    fold_of = dict(zip(patients, cycle(range(options.folds)), strict=False))
    changes = [f"steps={options.steps}", "severe_share=0.08", "site_share=0,0"]
    recipe, scores = load_recipe("compact", [f"training.{change}" for change in changes]), []
    for fold in range(options.folds):
        held_out = {patient for patient in patients if fold_of[patient] == fold}
        for score in held_out_scores(options.folder / str(fold), records, held_out, recipe):
            scores.append(score)
            if score.slices > 1:
                show(score.row.image.name, score.measures())
    for summary in summarise(scores):
        show(summary.group, {key: estimate.value for key, estimate in summary.estimates.items()})
    spread = np.nanmax([score.measures()["spread"] for score in scores if score.slices > 1])
    print(f"For export: --spread {np.ceil(100 * spread) / 100}")


if __name__ == "__main__":
    main()
