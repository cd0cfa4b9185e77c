"""Time the whole `pandfog segment` command against dcm2niix and lungmask, on one real series.

dcm2niix, the field's converter in C, only writes the series as an uncompressed NIfTI file. The two
take turns. The series is covid-chest, unless you give one. `--lungmask` names a Python that has
torch and lungmask. Only the forward passes of its network are timed, once, with random weights, at
its own size of 256 x 256. `--against` also times the command as it was at an earlier commit, and
`--model` with another bundle.

    python benchmarks/speed.py [SERIES_FOLDER] [--runs 5] [--lungmask PYTHON] [--against COMMIT]
"""

import argparse
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from builders.scans import COVID_CHEST

TARGET, LUNGMASK_TARGET, HELP_S, ONE_SLICE_S = 0.8, 1 / 50, 0.2, 0.5
LUNGMASK = """
import importlib.util, sys, time, torch
sys.path += importlib.util.find_spec("lungmask").submodule_search_locations
from resunet import UNet
network = UNet(
    n_classes=3, padding=True, depth=5, up_mode="upsample", batch_norm=True, residual=False
).eval()
batches, started = torch.rand(int(sys.argv[1]), 1, 256, 256).split(20), time.perf_counter()
with torch.inference_mode():
    for batch in batches:
        network(batch)
print(time.perf_counter() - started)
"""


def seconds(*command):
    started = perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - started


def earlier_command(commit, folder):
    """Unpack a commit, and return how to run its `pandfog` command on today's libraries."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder)
    return "env", f"PYTHONPATH={folder}:{folder}/cli", sys.executable, "-Pm", "pandfog_cli"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="?", type=Path, default=COVID_CHEST)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--lungmask", metavar="PYTHON")
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--model", metavar="BUNDLE")
    arguments = parser.parse_args()
    pandfog = shutil.which("pandfog", path=Path(sys.executable).parent)
    with TemporaryDirectory() as out:
        series = arguments.series
        files = sorted(series.iterdir())
        commands = {
            "dcm2niix": ("dcm2niix", "-z", "n", "-w", "1", "-o", out, series),
            "segment": (pandfog, "segment", series, "-o", f"{out}/result"),
            "one slice": (pandfog, "segment", files[len(files) // 2], "-o", f"{out}/slice"),
            "--help": (pandfog, "--help"),
        }
        if arguments.against:
            earlier = earlier_command(arguments.against, f"{out}/code")
            commands["earlier"] = (*earlier, "segment", series, "-o", f"{out}/earlier")
        if arguments.model:
            commands["model"] = (*commands["segment"], "--model", arguments.model)
        rounds = []
        for _ in range(arguments.runs + 1):
            rounds.append({name: seconds(*command) for name, command in commands.items()})
    del rounds[0]  # the first round only warms the caches
    medians = {}
    for name in commands:
        times = [one_round[name] for one_round in rounds]
        medians[name] = median(times)
        print(f"{name:10} {medians[name]:.2f} s (from {min(times):.2f} to {max(times):.2f})")
    ratio, share = median(times["segment"] / times["dcm2niix"] for times in rounds), 0
    print(f"ratio      {ratio:.2f} (target {TARGET} or less), on {len(files)} slices")
    slower = {}
    if arguments.against:
        for name in sorted({"segment", "model"} & commands.keys()):
            slower[name] = median(times[name] / times["earlier"] for times in rounds)
            print(
                f"{name:10} {slower[name]:.2f} times as long as at {arguments.against} (target 1)"
            )
    if arguments.lungmask:
        theirs = float(
            subprocess.check_output([arguments.lungmask, "-c", LUNGMASK, str(len(files))])
        )
        share = medians["segment"] / theirs
        print(
            f"lungmask   {theirs:.0f} s, {1 / share:.0f} times as long "
            f"(target {1 / LUNGMASK_TARGET:.0f})"
        )
    return (
        ratio > TARGET
        or slower.get("segment", 0) > 1
        or share > LUNGMASK_TARGET
        or medians["--help"] > HELP_S
        or medians["one slice"] > ONE_SLICE_S
    )


if __name__ == "__main__":
    sys.exit(main())
