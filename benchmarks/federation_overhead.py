"""Measure what federation adds to a round with two minutes of training.

It runs `pandfog federate local` on the CT collections. The four sites, their SuperNodes, the
SuperLink and the coordinator share this machine's cores. A round's training lasts from the first
site's first step until the last site's last step, and the rest of the round is overhead.

    python benchmarks/federation_overhead.py [--steps-a-round 160]
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

from builders.scans import SHARED_DATA

TARGET, ROUNDS = 0.3, 1
BEGUN, ENDED = ": training", "Its loss here"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps-a-round", type=int, default=160, help="so that a round trains for about 120 s"
    )
    steps = ROUNDS * parser.parse_args().steps_a_round
    with TemporaryDirectory() as name:
        options = f"--steps={steps}", f"--rounds={ROUNDS}", "--set=training.site_share=0,0"
        manifest = SHARED_DATA / "ct/manifest.csv"
        command = [sys.executable, "-m", "pandfog_cli", "federate", "local", manifest, "-o", name]
        seen, rounds, table = {}, [], Path(name, "rounds.csv")
        with subprocess.Popen([*command, *options]) as federation:
            while len(rounds) < ROUNDS:
                assert federation.poll() is None
                sleep(0.1)
                for home in Path(name).glob("sites/*"):
                    path = home / f"{home.name}.log"
                    log = path.read_text() if path.exists() else ""
                    for mark in (BEGUN, ENDED):
                        seen.setdefault((log.count(mark), mark, home.name), monotonic())
                rounds = (
                    list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []
                )
            federation.terminate()
    shares = []
    for number, row in enumerate(rounds, 1):
        begun = [at for key, at in seen.items() if key[:2] == (number, BEGUN)]
        ended = [at for key, at in seen.items() if key[:2] == (number, ENDED)]
        training_s = max(ended) - min(begun)
        shares.append(float(row["seconds"]) / training_s - 1)
        print(
            f"Round {number}: {training_s:.0f} s of training in {float(row['seconds']):.0f} s: "
            f"{shares[-1]:.0%} more"
        )
    return max(shares) > TARGET


if __name__ == "__main__":
    sys.exit(main())
