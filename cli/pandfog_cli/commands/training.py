"""Commands that make and bundle a model."""

from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pandfog import NO_LICENCE
from pandfog.errors import SettingsError
from pandfog.fog import DEFAULT_FLEET
from pandfog_cli.extras import extra
from pandfog_cli.options import (
    Changes,
    Fleet,
    Licence,
    Manifest,
    RecipeName,
    Region,
    RunFolder,
    Start,
    Steps,
)
from pandfog_cli.progress import progress

if TYPE_CHECKING:
    from pandfog.inference.bundle import Archive, Bundle
    from pandfog.xray.classifier import Classifier
    from pandfog_model.recipe import AnyRecipe

BundleOut = Annotated[
    Path, typer.Option("--out", "-o", help="A .zip file, or a folder to hold SHA256.zip.")
]


def chosen_recipe(
    name: str | None,
    steps: int | None,
    changes: list[str] | None,
    start: str | None,
    manifest: Path | None,
) -> tuple[AnyRecipe, Bundle | Classifier | None]:
    """Return the recipe that the options describe, and the starting model if there is one."""
    from pandfog.xray.classifier import Classifier, load_either
    from pandfog_model.lobes.manifest import lists_lobes
    from pandfog_model.recipe import load_recipe
    from pandfog_model.xray.manifest import lists_radiographs

    first = load_either(start) if start else None
    if isinstance(first, Classifier) or (manifest and lists_radiographs(manifest)):
        name = name or "squeezenet"
    elif manifest and lists_lobes(manifest):
        name = name or "lobes"
    changes = [*(changes or ()), *([f"training.steps={steps}"] if steps else ())]
    return load_recipe(name or ("fine-tune" if first else "compact"), changes, first), first


def manifest(
    folders: Annotated[
        list[Path],
        typer.Argument(
            metavar="FOLDER...", help="COVID-19-CT-Seg, MosMed, MedSeg or nnU-Net data, unzipped."
        ),
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", help="The folder for manifest.csv and the converted scans."),
    ],
    test_share: Annotated[
        float, typer.Option(min=0, max=0.9, help="The share of each site's patients to test on.")
    ] = 0.2,
    val_share: Annotated[
        float,
        typer.Option(min=0, max=0.9, help="The share of each site's patients to validate on."),
    ] = 0.0,
) -> None:
    """Turn public collections, as published, into a manifest for training."""
    from pandfog_cli.tables import print_table
    from pandfog_model.data.datasets.gather import MANIFEST, find_cases, gather
    from pandfog_model.data.records import SPLITS

    cases = find_cases(folders)
    with progress("scan", len(cases)) as show:
        records = gather(
            cases,
            out,
            test_share=test_share,
            val_share=val_share,
            on_case=lambda done: show(done, ""),
        )
    counts = Counter((record["site"], record["split"]) for record in records)
    print_table(
        [
            {"site": site} | {split: counts[site, split] for split in SPLITS}
            for site in sorted({case.site for case in cases})
        ]
    )
    for site in sorted({case.site for case in cases if case.patient is None}):
        print(
            f"Some scans of {site} are published without a patient identifier, "
            "so all of that site are in train."
        )
    print(f"Next: pandfog train {out / MANIFEST} -o runs/mine")


def train(
    manifest: Manifest,
    out: RunFolder,
    recipe: RecipeName = None,
    steps: Steps = None,
    changes: Changes = None,
    start: Start = None,
    teacher: Annotated[
        str | None, typer.Option(help="Distil this bundle, or 'shipped'. By default, --from.")
    ] = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1, help="How many processes train together.")] = 1,
    process: Annotated[int, typer.Option(min=0, help="This process's number, from 0.")] = 0,
    cloud: Annotated[
        bool, typer.Option("--cloud", help="Train on a Spot GPU, and fetch the bundle.")
    ] = False,
    licence: Licence = NO_LICENCE,
    fleet: Fleet = DEFAULT_FLEET,
    stack: Annotated[
        str | None, typer.Option(help="The training stack, if it is not FLEET-training.")
    ] = None,
    region: Region = None,
) -> None:
    """Train a network on a manifest's train split. The last four options go with --cloud."""
    from pandfog.inference.bundle import load_bundle
    from pandfog.storage.ownership import require_writable
    from pandfog.xray.classifier import Classifier
    from pandfog_model.recipe import Recipe

    if process >= processes or (processes > 1) != bool(coordinator) or (cloud and coordinator):
        raise SettingsError(
            "These options don't describe a set of processes",
            "Give each the same --coordinator and --processes, and its own --process, from 0. "
            "--cloud takes none.",
        )
    chosen, first = chosen_recipe(recipe, steps, changes, start, manifest)
    teaching = load_bundle(teacher) if teacher else None
    if not isinstance(chosen, Recipe) and (cloud or teacher):
        raise SettingsError(
            "--cloud and --teacher are for CT scans", "Leave them out for X-rays and lobes."
        )
    if cloud and isinstance(chosen, Recipe) and not isinstance(first, Classifier):
        from pandfog_infra.account import aws_session
        from pandfog_infra.batch.submit import CloudTraining

        require_writable(out)
        with aws_session("Training in the cloud", region) as session:
            remote = CloudTraining(
                session, stack or f"{fleet}-training", lambda line: print(line, flush=True)
            )
            name = remote.upload(manifest, chosen, first, teaching, licence)
            print(f"The bundle is {remote.finish(name, out)}")
        return
    with extra("train"):
        from pandfog_model.training.devices import Cluster

        if coordinator:
            Cluster(coordinator, processes, process).join()
        from pandfog_model.training.loop import train

    losses: deque[float] = deque(maxlen=100)
    with progress("step", chosen.training.steps) as show:

        def on_step(step: int, loss: float) -> None:
            losses.append(loss)
            show(step, f"loss {fmean(losses):.3f}")

        run = train(manifest, chosen, out, start=first, teacher=teaching, on_step=on_step)
    print(f"Trained for {run.step} steps. Next: pandfog export {out} -o model.zip")


def tune(
    manifest: Manifest,
    recipe: RecipeName = None,
    steps: Steps = None,
    changes: Changes = None,
    start: Start = None,
    trials: Annotated[int, typer.Option(min=2, help="How many training runs to try.")] = 24,
    at_random: Annotated[
        bool, typer.Option("--random", help="Search at random, not by glowworm swarm.")
    ] = False,
) -> None:
    """Search for hyperparameters.

    Trials are scored on the val split, or on a fifth of the train patients if there is none.
    """
    chosen, first = chosen_recipe(recipe, steps, changes, start, manifest)
    with extra("train"):
        from pandfog_model.tuning.search import Trial, tune

    def described(trial: Trial) -> str:
        return f"loss {trial.loss:.3f}: " + " ".join(
            f"--set training.{k}={v}" for k, v in trial.settings.items()
        )

    done = tune(
        manifest,
        chosen,
        trials=trials,
        start=first,
        at_random=at_random,
        on_trial=lambda trial: print(described(trial), flush=True),
    )
    print(f"The best has {described(min(done, key=lambda trial: trial.loss))}")


def export(
    run: Annotated[Path, typer.Argument(help="The folder that `pandfog train` wrote.")],
    out: BundleOut,
    licence: Licence = NO_LICENCE,
    partner: Annotated[
        str,
        typer.Option(
            "--with", help="The bundle that gives the other CT networks, and the second opinion."
        ),
    ] = "shipped",
    spread: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=10,
            help="The error that `evaluate --split val` found. Reports then give a range.",
        ),
    ] = None,
    dice: Annotated[
        float | None,
        typer.Option(min=1, max=100, help="The Dice that `evaluate` found for a lobe network."),
    ] = None,
) -> None:
    """Turn a training run into a model bundle."""
    from pandfog.inference.bundle import load_bundle

    with extra("train"):
        from pandfog_model.export.bundle import export
        from pandfog_model.training.checkpoint import load_checkpoint

    stated: dict[str, Any] = {"licence": licence, "spread": spread, "dice": dice}
    _write_bundle(
        out, lambda: export(*load_checkpoint(run), partner=load_bundle(partner), **stated)
    )


def wrap(
    network: Annotated[Path, typer.Argument(help="An ONNX network that outlines CT slices.")],
    description: Annotated[Path, typer.Argument(help="A TOML file: what it takes and gives.")],
    out: BundleOut,
) -> None:
    """Turn your own ONNX network into a model bundle."""
    from pandfog_model.export.wrap import wrap

    _write_bundle(out, lambda: wrap(network, description))


def _write_bundle(out: Path, make: Callable[[], Archive[Any]]) -> None:
    """Check that `out` can be written, then make the bundle and write it."""
    from pandfog.storage.ownership import require_writable, write_output

    named = out.suffix.lower() == ".zip"
    require_writable(out.parent if named else out)
    bundle = make()
    target = out if named else out / f"{bundle.sha256}.zip"
    write_output(target, bundle.content)
    print(f"{target}: {len(bundle.content) / 1e6:.1f} MB, SHA-256 {bundle.sha256}")
