"""Measure the time and peak memory of every ingest route and command (Linux).

Each time is compared with a floor, a lower bound that is measured in the same run. It is pydicom's
time to parse each header, the codec's time for each slice, and ONNX Runtime's time for each slice
that the network is given, all divided by the cores. The scans repeat ten slices of each of three
patients, forwards and backwards at 1.25 mm, so every slice holds lung.

    python benchmarks/table.py [--slices 1 30 300 3000] [--only "web API" ...] [--keep FOLDER]
"""

import argparse
import io
import os
import re
import subprocess
import sys
import timeit
from contextlib import nullcontext
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import imagecodecs
import numpy as np
import pydicom
from isal import igzip
from pydicom import uid
from pydicom.encaps import generate_frames

import pandfog
import routes
from builders.scans import SHARED_DATA, restack, voxels_of, write_nifti
from pandfog.fog.policy import INBOX_MAX_SLICES
from pandfog.inference.anatomy import find_anatomy
from pandfog.inference.bundle import load_bundle
from pandfog.inference.runtime import slab_logits
from pandfog.inference.slab import Slab
from pandfog.pipeline import prepare
from pandfog.process.cores import available_cores
from pandfog_model.recipe import load_recipe

RAW, JPEG, J2K, NIFTI = "raw", "JPEG Lossless", "JPEG 2000", "NIfTI"
SOURCES = {
    RAW: ("clear-slab-1", uid.ExplicitVRLittleEndian, bytes),
    JPEG: ("covid-slab", uid.JPEGLosslessSV1, imagecodecs.jpeg8_decode),
    J2K: (
        "clear-slab-2",
        uid.JPEG2000Lossless,
        lambda coded: imagecodecs.jpeg2k_decode(coded, numthreads=1),
    ),
}
ROUTES = {
    "Python": (routes.python, (RAW, JPEG, J2K, NIFTI)),
    "watched folder": (routes.watched_folder, (JPEG,)),
    "DICOM node": (routes.dicom_node, (JPEG,)),
    "web API": (routes.web_api, (JPEG,)),
    "fog": (routes.fog, (JPEG,)),
    "inference function": (routes.inference_function, (JPEG,)),
    "inbox function": (routes.inbox_function, (JPEG,)),
}
COMMANDS = ("command", "one core", "batch", "evaluate", "train")
FLOOR_TARGET, GROWTH_TARGET, FROM_SLICES = 2, 11, 300
MEMORY_LIMITS_MB = {500: 500, 3000: 1500}
# The child's own high-water mark; getrusage would include what it inherited from this process.
MEASURED = """
import atexit
from pandfog_cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read()))
main()
"""


def seconds(call, repeats=15):
    return median(timeit.repeat(call, number=1, repeat=repeats))


def peak_mb(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def command(*arguments, cores=None):
    """Run a `pandfog` command, and return its seconds and its peak memory in MB."""
    started, pin = perf_counter(), cores and (lambda: os.sched_setaffinity(0, cores))
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], capture_output=True, text=True, preexec_fn=pin
    )
    assert not done.returncode, done.stderr
    return perf_counter() - started, peak_mb(done.stdout)


class Table:
    def __init__(self, folder):
        self.folder, self.rows, self.floor = folder, [], cache(self._floor)

    def scan(self, kind, slices):
        path = self.folder / f"{kind}-{slices}{'.nii.gz' * (kind == NIFTI)}"
        if kind == NIFTI and not path.exists():
            write_nifti(path.with_suffix(""), *voxels_of(self.scan(RAW, slices)))
            path.write_bytes(igzip.compress(path.with_suffix("").read_bytes(), 1))
            path.with_suffix("").unlink()
        elif not path.exists():
            source, syntax, _ = SOURCES[kind]
            restack(
                path,
                abs((np.arange(slices) / 2 + 4) % 18 - 9),
                1.25,
                syntax,
                SHARED_DATA / "dicom" / source,
            )
        return path

    def _floor(self, kind, slices):
        """Return the floor for a scan, in seconds of one core."""
        bundle = load_bundle()
        prepared = prepare(pandfog.read_scan(self.scan(kind, min(slices, 30))), bundle)
        slabs = list(prepared.slabs())
        both_s = seconds(lambda: [slab_logits(slab, bundle) for slab in slabs], 3)
        both_s += seconds(lambda: find_anatomy(prepared.images, prepared.grid, bundle), 3)
        network_s = both_s * available_cores() / min(slices, 30)
        if kind == NIFTI:
            content = self.scan(kind, 30).read_bytes()
            return slices * (network_s + seconds(lambda: igzip.decompress(content), 3) / 30)
        content = next(self.scan(kind, 1).iterdir()).read_bytes()
        coded = pydicom.dcmread(io.BytesIO(content)).PixelData
        coded = coded if kind == RAW else next(generate_frames(coded, number_of_frames=1))
        return slices * (
            network_s
            + seconds(lambda: (pydicom.dcmread(io.BytesIO(content)), SOURCES[kind][2](coded)))
        )

    def add(self, label, kind, slices, time_s, memory_mb, floor_s, *, warm=True):
        self.rows.append((label, kind, slices, time_s, time_s / floor_s, memory_mb, warm))
        print(
            f"| {label} | {kind} | {slices:,} | {time_s:.2f} | {floor_s:.2f} |",
            f"{time_s / floor_s:.1f} | {memory_mb:.0f} |",
            flush=True,
        )

    def route(self, label, sizes):
        route, kinds = ROUTES[label]
        with TemporaryDirectory(dir=self.folder) as name, route(Path(name)) as (send, pids):
            send(self.scan(JPEG, 30))
            for slices, kind in product(sizes, kinds):
                if label != "inbox function" or slices <= INBOX_MAX_SLICES:
                    scan = self.scan(kind, slices)
                    floor_s = self.floor(kind, slices) / available_cores()
                    for pid in pids:
                        Path(f"/proc/{pid}/clear_refs").write_text("5")
                    time_s = median(send(scan) for _ in range(repeats(slices)))
                    memory_mb = max(
                        peak_mb(Path(f"/proc/{pid}/status").read_text()) for pid in pids
                    )
                    self.add(label, kind, slices, time_s, memory_mb, floor_s)

    def command(self, label, sizes):
        out, cores = self.folder / "out", available_cores()
        if label in ("command", "one core"):
            pinned = {min(os.sched_getaffinity(0))} if label == "one core" else None
            for slices in sizes:
                runs = [
                    command("segment", self.scan(JPEG, slices), "-o", out, cores=pinned)
                    for _ in range(repeats(slices))
                ]
                self.add(
                    label,
                    JPEG,
                    slices,
                    *np.median(runs, axis=0),
                    self.floor(JPEG, slices) / (1 if pinned else cores),
                    warm=False,
                )
        elif label == "batch":
            scans = [(kind, FROM_SLICES) for kind in (RAW, JPEG, J2K, NIFTI)]
            with TemporaryDirectory(dir=self.folder) as out:
                measured = command("segment", *(self.scan(*scan) for scan in scans), "-o", out)
            self.add(
                label,
                "one of each",
                4 * FROM_SLICES,
                *measured,
                sum(self.floor(*scan) for scan in scans) / cores,
            )
        elif label == "evaluate":
            for slices in (slices for slices in sizes if 1 < slices <= FROM_SLICES):
                measured = command("evaluate", self.manifest(slices, "test", copies=3))
                self.add(
                    label,
                    f"{NIFTI}, 3 scans",
                    3 * slices,
                    *measured,
                    3 * self.floor(NIFTI, slices) / cores,
                )
        else:
            self.training()

    def training(self, steps=(10, 110)):
        """Time training as the difference between two runs.

        A crop's floor is three passes of the served network: one forward and two backward.
        """
        runs = []
        for count in steps:
            with TemporaryDirectory(dir=self.folder) as out:
                options = "-o", out, f"--steps={count}", "--set=training.site_share=0,0"
                runs.append(command("train", self.manifest(30, "train"), *options))
        config = load_recipe("compact").training
        batch = Slab(np.zeros((config.batch, config.crop, config.crop), "u1"), 0)
        crops = config.batch * (steps[1] - steps[0])
        floor_s = 3 * crops / config.batch * seconds(lambda: slab_logits(batch, load_bundle()))
        self.add("train", "crops", crops, runs[1][0] - runs[0][0], runs[1][1], floor_s)

    def manifest(self, slices, split, copies=1):
        """Write a manifest whose labels are the model's own outlines."""
        scan, labels = self.scan(NIFTI, slices), self.folder / f"labels-{slices}"
        pandfog.segment(scan).save(labels)
        rows = [
            f"a,{n},{split},{scan},{labels}/lesions.nii.gz,{labels}/lungs.nii.gz"
            for n in range(copies)
        ]
        path = self.folder / "manifest.csv"
        path.write_text("\n".join(["site,patient,split,image,lesion,lung", *rows]))
        return path

    def misses(self):
        times = {(label, kind, slices): time_s for label, kind, slices, time_s, *_ in self.rows}
        for label, kind, slices, time_s, ratio, memory_mb, warm in self.rows:
            case = f"{label}, {kind}, {slices}"
            if warm and slices >= FROM_SLICES and ratio > FLOOR_TARGET:
                yield f"{case}: {ratio:.1f} times its floor (target {FLOOR_TARGET})"
            if label == "command" and memory_mb > MEMORY_LIMITS_MB.get(slices, np.inf):
                yield f"{label}, {slices}: {memory_mb:.0f} MB (target {MEMORY_LIMITS_MB[slices]})"
            growth = time_s / times.get((label, kind, slices / 10), np.inf)
            if growth > GROWTH_TARGET:
                yield f"{case}: {growth:.1f} times a tenth of it (target {GROWTH_TARGET})"


def repeats(slices):
    return 3 if slices <= FROM_SLICES else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, nargs="+", default=[1, 30, 300, 3000])
    parser.add_argument(
        "--only", nargs="+", choices=[*COMMANDS, *ROUTES], default=[*COMMANDS, *ROUTES]
    )
    parser.add_argument(
        "--keep", type=Path, help="make the scans here, or find them; they take 5 GB"
    )
    arguments = parser.parse_args()
    print("| Route | Format | Slices | Time, s | Floor, s | Ratio | Peak, MB |")
    with nullcontext(arguments.keep) if arguments.keep else TemporaryDirectory() as name:
        table = Table(Path(name).absolute())
        for label in arguments.only:
            (table.route if label in ROUTES else table.command)(label, arguments.slices)
    misses = list(table.misses())
    print(*misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
