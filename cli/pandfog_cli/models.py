"""Commands that make, score and bundle a model."""

from pathlib import Path
from typing import Annotated

import typer

from pandfog_cli.extras import extra
from pandfog_cli.options import Json, Model
from pandfog_cli.progress import progress

Manifest = Annotated[Path, typer.Argument(help="CSV with the columns site, patient, split, image, lesion, lung.")]


def train(
    manifest: Manifest,
    out: Annotated[Path, typer.Option("--out", "-o", help="The run's folder. A run found there is resumed.")],
    recipe: Annotated[str, typer.Option(help="A built-in recipe's name, or a TOML file.")] = "compact",
    steps: Annotated[int | None, typer.Option(min=1, help="In place of the recipe's number of steps.")] = None,
    start: Annotated[
        str | None, typer.Option("--from", help="Start from this bundle's weights, or from 'shipped'.")
    ] = None,
) -> None:
    """Train a network on a manifest's train split."""
    from collections import deque
    from statistics import fmean

    from pandfog.bundle import load_bundle
    from pandfog_model.recipe import load_recipe

    with extra("train"):
        from pandfog_model.train import train

    chosen = load_recipe(recipe)
    chosen = chosen.with_steps(steps or chosen.training.steps)
    bundle = None if start is None else load_bundle(None if start == "shipped" else start)
    losses: deque[float] = deque(maxlen=100)
    with progress("step", chosen.training.steps) as show:

        def on_step(step: int, loss: float) -> None:
            losses.append(loss)
            show(step, f"loss {fmean(losses):.3f}")

        run = train(manifest, chosen, out, start=bundle, on_step=on_step)
    print(f"Trained for {run.step} steps. Next: pandfog export {out} -o model.zip")


def export(
    run: Annotated[Path, typer.Argument(help="The folder that `pandfog train` wrote.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A .zip file, or a folder to hold SHA256.zip.")],
    licence: Annotated[
        str, typer.Option(help="The weights' licence, which follows from their data's.")
    ] = "unspecified",
) -> None:
    """Turn a training run into a model bundle."""
    from pandfog.files import flush
    from pandfog.results.folder import scratch_in

    with extra("train"):
        from pandfog_model.checkpoint import load_checkpoint
        from pandfog_model.export import export

    named = out.suffix.lower() == ".zip"
    with scratch_in(out.parent if named else out) as scratch:
        bundle = export(*load_checkpoint(run), licence=licence)
        target, partial = out if named else out / f"{bundle.sha256}.zip", scratch / "bundle"
        partial.write_bytes(bundle.content)
        flush(partial)
        partial.replace(target)
    print(f"{target}: {len(bundle.content) / 1e6:.1f} MB, SHA-256 {bundle.sha256}")


def evaluate(
    manifest: Manifest,
    model: Model = None,
    split: Annotated[str, typer.Option(help="train, val or test.")] = "test",
    as_json: Json = False,
) -> None:
    """Give a bundle's Dice per volume and per site."""
    import json

    from pandfog.bundle import load_bundle
    from pandfog_cli.tables import print_table
    from pandfog_model.evaluate import score, summarise
    from pandfog_model.manifest import read_manifest

    bundle, rows, scores = load_bundle(model), read_manifest(manifest, split), []
    with progress("scan", len(rows)) as show:
        for row in rows:
            scores.append(score(row, bundle))
            show(len(scores), "")
    scans, sites = [s.as_row() for s in scores], [s.as_row() for s in summarise(scores)]
    if as_json:
        print(json.dumps({"model": bundle.sha256, "split": split, "scans": scans, "summary": sites}, indent=2))
    else:
        print_table(scans)
        print_table(sites)
