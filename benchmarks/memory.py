"""Peak memory and time of `pandfog segment`, every output written, on long series of 512 x 512 (Linux).

The series repeat covid-chest's slices, 1.25 mm apart: no slices are averaged, and nearly all hold lung.

    python benchmarks/memory.py [SLICES...]
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from pydicom import uid

from exports import COVID_CHEST, voxels_of, write_series

LIMITS_MB = {500: 500, 3000: 1500}
# The child's own high-water mark; getrusage would include what it inherited from this process.
MEASURED = """
import atexit, re
from pandfog_cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def main():
    voxels, affine = voxels_of(COVID_CHEST)
    affine[:3, 2] /= 2
    over = False
    for slices in map(int, sys.argv[1:] or LIMITS_MB):
        with TemporaryDirectory() as name:
            there_and_back = 30 + abs(np.arange(slices) % 120 - 60)
            series = write_series(
                Path(name, "series"), voxels[:, :, there_and_back], affine, syntax=uid.JPEGLosslessSV1
            )
            started = perf_counter()
            output = subprocess.check_output(
                [sys.executable, "-c", MEASURED, "segment", series, "-o", Path(name, "out")]
            )
            seconds, peak_mb = perf_counter() - started, int(output.split()[-1]) * 1024 / 1e6
        print(f"{slices:5} slices: {peak_mb:5.0f} MB peak, {seconds:5.1f} s, {1000 * seconds / slices:.1f} ms each")
        over |= peak_mb > LIMITS_MB.get(slices, np.inf)
    return over


if __name__ == "__main__":
    sys.exit(main())
