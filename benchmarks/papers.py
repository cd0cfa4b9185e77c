"""Repeat the experiment of the PANDFOG paper (docs/papers.md) on the compact network.

It is sized for one core, and reports lesion Dice on each site's test patients, as the mean and the
range over several seeds.

    python benchmarks/papers.py FOLDER [--steps 700] [--seeds 3] [--only NAME...]

Runs are kept in FOLDER, and a second call resumes them. Where a site is left out, the methods of
normalising for an unseen site are compared too. That uses the site's *train* patients, so that the
choice does not depend on the test patients.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from builders.scans import SHARED_DATA
from pandfog.process.memory import keep_freed_memory
from pandfog_model.data.manifest import FILE_COLUMNS, read_manifest, write_manifest
from pandfog_model.data.sampler import Sampler
from pandfog_model.data.training_scan import Layer, TrainingScan
from pandfog_model.evaluation.scores import score
from pandfog_model.evaluation.summary import summarise
from pandfog_model.export.bundle import export
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.outputs import Output
from pandfog_model.recipe import load_recipe
from pandfog_model.training.checkpoint import load_checkpoint
from pandfog_model.training.learner import POOLED, part_of
from pandfog_model.training.loop import train

SITES = ("coronacases", "radiopaedia", "sirm")
POOLING, SCHEME = ["training.site_share=0,0"], ["training.site_share=0.7,0"]
SWAPPED_IN = ("coronacases-002", "coronacases-004")
"""These replace two radiopaedia volumes, in a run that is as small as one without coronacases."""
RUNS = {
    "pooled": (SITES, POOLING),
    "multi-decoder, sSE": (SITES, SCHEME),
    "multi-decoder, brief": (SITES, ["training.site_share=0.2,0"]),
    "equal size": ([*SWAPPED_IN, "radiopaedia-1", "radiopaedia-9", "sirm"], SCHEME),
    **{f"without {site}": (set(SITES) - {site}, SCHEME) for site in SITES},
    **{f"only {site}": ([site], POOLING) for site in SITES},
    **{
        f"multi-decoder, {g}": (SITES, [*SCHEME, f"network.gate={g.lower()}"])
        for g in ("cSE", "scSE", "RR")
    },
}
ROWS, COLUMNS, SAMPLE = 224, 288, 8

logits = nnx.jit(MultiDecoder.__call__)


def experiment(folder, rows, sites, recipe):
    """Train on the `train` rows of `sites`, which may also name single patients."""
    folder.mkdir(parents=True, exist_ok=True)
    cells = (
        {"site": r.site, "patient": r.patient, "split": "train"}
        | {c: getattr(r, c) for c in FILE_COLUMNS}
        for r in rows
        if r.split == "train" and (r.site in sites or r.patient in sites)
    )
    write_manifest(folder / "manifest.csv", list(cells))
    train(folder / "manifest.csv", recipe, folder)
    run, learner = load_checkpoint(folder)
    bundle = export(run, learner, licence="none")
    summaries = summarise([score(row, bundle) for row in rows if row.split == "test"])
    dice = {s.group.partition(",")[0]: s.estimates["lesion_dice"].value for s in summaries}
    figures = {"dice": {site: dice[site] for site in SITES}}
    if "coronacases" not in sites:
        others = [r for r in rows if r.site == "coronacases" and r.patient not in SWAPPED_IN]
        figures["unseen coronacases"] = {
            r.patient[-3:]: score(r, bundle).measures()["lesion_dice"] for r in others
        }
    if len(sites) == len(SITES) - 1:
        unseen = [
            TrainingScan.load(r, recipe)
            for r in rows
            if r.split == "train" and r.site in set(SITES) - set(sites)
        ]
        recalibrate(
            learner,
            Sampler(
                [TrainingScan.load(r, recipe) for r in read_manifest(folder / "manifest.csv")],
                recipe.trained(batch=64, site_share=(1, 1), sites_per_step="all"),
            ),
        )
        figures["normalisations"] = normalisations(learner, sorted(sites), unseen)
    return figures


def recalibrate(learner, sampler):
    """Recompute each site's batch statistics.

    Site-specific steps fade out during training, so the statistics lag behind the kernels.
    """
    for site, batch in sampler.draw(0).items():
        network = learner.network(site)
        network.train(momentum=0.0)
        logits(network, batch.images, batch.guide)
        learner.state[part_of(site)]["statistics"] = nnx.to_pure_dict(
            nnx.state(network, nnx.BatchStat)
        )


def normalisations(learner, sites, scans):
    """Return each normalisation's lesion Dice on the network's grid, with no clean-up."""
    pooled, by_site = learner.network(), [learner.network(site) for site in sites]
    kept, parts = learner.state[POOLED], [learner.state[part_of(site)] for site in sites]
    mean = {
        k: jax.tree.map(lambda *x: sum(x) / len(x), *(part[k] for part in parts))
        for k in ("parameters", "statistics")
    }
    learner.state[POOLED] = mean
    averaged, learner.state[POOLED] = learner.network(), kept
    counts = {}
    for scan in scans:
        grey, lesion = scan.layers[..., Layer.GREY], scan.layers[..., Layer.LESION, None]
        chosen = np.arange(0, len(grey), 2)
        near = (chosen[:, None] + scan.context * np.arange(-1, 2)).clip(0, len(grey) - 1)
        images = np.stack([centred(np.dstack(grey[z]) / np.float32(255)) for z in near])
        labelled = np.stack([centred(lesion[z])[..., 0] > 127 for z in chosen])
        own = nnx.clone(pooled)
        own.train(momentum=0.0)
        logits(own, images[np.linspace(0, len(images) - 1, SAMPLE).astype(int)])
        own.eval()
        nearest = min(by_site, key=lambda network, own=own: distance(network, own))
        for name, network in (
            ("pooled", pooled),
            ("mean of sites", averaged),
            ("nearest site", nearest),
            ("the scan's own", own),
        ):
            found = np.concatenate(
                [logits(network, image[None])[..., Output.LESION] > 0 for image in images]
            )
            counts.setdefault(name, []).append(
                (2 * (found & labelled).sum(), found.sum() + labelled.sum())
            )
    pool = len(scans[0].layers) == 1
    return {
        name: 100
        * float(np.divide(*np.sum(c, 0)) if pool else np.mean(np.divide(*np.transpose(c))))
        for name, c in counts.items()
    }


def distance(network, other):
    a, b = network.encoder.stages[0].down.norm, other.encoder.stages[0].down.norm
    return float(
        np.sum((a.mean[...] - b.mean[...]) ** 2 + (a.var[...] ** 0.5 - b.var[...] ** 0.5) ** 2)
    )


def centred(plane):
    """Crop or pad a plane to one fixed size, so that the network is compiled only once."""
    padded = np.pad(plane, ((ROWS, ROWS), (COLUMNS, COLUMNS), (0, 0)))
    top, left = (len(padded) - ROWS) // 2, (padded.shape[1] - COLUMNS) // 2
    return padded[top : top + ROWS, left : left + COLUMNS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--manifest", type=Path, default=SHARED_DATA / "ct/manifest.csv")
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    keep_freed_memory()
    jax.config.update("jax_compilation_cache_dir", str(options.folder / "compiled"))
    rows = read_manifest(options.manifest.absolute())
    small = [
        f"training.steps={options.steps}",
        "training.crop=128",
        "training.batch=8",
        "training.severe_share=0",
    ]
    for name in options.only:
        sites, changes = RUNS[name]
        runs = []
        for seed in range(options.seeds):
            saved = options.folder / name / str(seed) / "figures.json"
            if not saved.exists():
                recipe = load_recipe("compact", [*small, *changes, f"training.seed={seed}"])
                saved.write_text(json.dumps(experiment(saved.parent, rows, sites, recipe)))
            runs.append(json.loads(saved.read_text()))
        for what in runs[0]:
            columns = {key: [run[what][key] for run in runs] for key in runs[0][what]}
            columns["mean"] = np.mean(list(columns.values()), axis=0)
            cells = (
                f"{k} {np.mean(v):.1f} ({min(v):.1f} to {max(v):.1f})" for k, v in columns.items()
            )
            print(f"{name:22}{what:20}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
