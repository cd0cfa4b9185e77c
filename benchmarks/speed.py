"""The whole `pandfog segment` command beside the conversion yardstick, on one DICOM series.

The yardstick is a Python process in which SimpleITK reads the series and writes it as .nii.gz. The two take turns.

    python benchmarks/speed.py [SERIES_FOLDER] [--runs 7]
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from exports import COVID_CHEST

TARGET = 0.75
YARDSTICK = """
import sys, SimpleITK as sitk
reader = sitk.ImageSeriesReader()
reader.SetFileNames(reader.GetGDCMSeriesFileNames(sys.argv[1]))
sitk.WriteImage(reader.Execute(), sys.argv[2])
"""


def seconds(*command):
    started = perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="?", type=Path, default=COVID_CHEST)
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    with TemporaryDirectory() as out:
        commands = {
            "yardstick": (sys.executable, "-c", YARDSTICK, arguments.series, f"{out}/converted.nii.gz"),
            "segment": (sys.executable, "-m", "pandfog_cli", "segment", arguments.series, "-o", f"{out}/result"),
        }
        rounds = [{name: seconds(*command) for name, command in commands.items()} for _ in range(arguments.runs + 1)][
            1:
        ]
    for name in commands:
        times = [times[name] for times in rounds]
        print(f"{name:10} {median(times):.2f} s (from {min(times):.2f} to {max(times):.2f})")
    ratio = median(times["segment"] / times["yardstick"] for times in rounds)
    print(f"ratio      {ratio:.2f} (target {TARGET} or less)")
    return ratio > TARGET


if __name__ == "__main__":
    sys.exit(main())
