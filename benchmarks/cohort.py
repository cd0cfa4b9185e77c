"""Kill a large batch twice, let it finish, and check that `summary.csv` has one row for each scan.

python benchmarks/cohort.py [--scans 200]
"""

import argparse
import csv
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter, sleep

from builders.scans import write_nifti
from pandfog.phantom import chest_phantom


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=200)
    count = parser.parse_args().scans
    with tempfile.TemporaryDirectory() as name:
        folder, out = Path(name), Path(name) / "out"
        scans = [
            str(write_nifti(folder / f"{seed}.nii", *chest_phantom(seed, slices=30, side=128)))
            for seed in range(count)
        ]
        command = [sys.executable, "-m", "pandfog_cli", "segment", *scans, "-o", out]
        started = perf_counter()
        for share, stop in ((0.3, signal.SIGKILL), (0.6, signal.SIGINT)):
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as batch:
                while batch.poll() is None and len([*out.glob("*/report.json")]) < share * count:
                    sleep(0.1)
                batch.send_signal(stop)
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        with (out / "summary.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        measured = [row["scan"] for row in rows if row["status"] == "measured" and row["ct_score"]]
        print(
            f"{len(rows)} rows for {count} scans, {len(measured)} with a score, in "
            f"{perf_counter() - started:.0f} s. Done before: {printed.count('Done before')}."
        )
        return [row["scan"] for row in rows] != scans


if __name__ == "__main__":
    sys.exit(main())
