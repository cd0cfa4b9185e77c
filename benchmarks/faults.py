"""Send scans through two gateways and two workers while faults are injected (Linux).

The agents are real processes on the loopback stack. The benchmark exits non-zero unless every
accepted scan is delivered with exactly the masks that `pandfog.segment` gives.

    python benchmarks/faults.py [--quick] [--seed N] [--sabotage verification|journal]

`--sabotage` breaks one safeguard in the gateways, to show that the benchmark then fails.
"""

import argparse
import os
import random
import resource
import signal
import sys
import threading
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep

import nibabel as nib
import numpy as np

import pandfog
from builders.scans import write_nifti
from pandfog.fog.policy import SitePolicy
from pandfog.phantom import chest_phantom
from pandfog.storage.slab_store import SlabResult
from pandfog_edge.ingest.intake import take_in
from pandfog_infra.loopback import stack as loopback
from uplink import Uplink

GATEWAYS, WORKERS = ("gateway-1", "gateway-2"), ("worker-1", "worker-2")
IN_FLIGHT = 4


class Chaos:
    """The faults. Each is a context manager that breaks something, and repairs it on exit."""

    def __init__(self, stack, uplink, gateways, rng):
        self.stack, self.uplink, self.gateways, self.rng = stack, uplink, gateways, rng

    def child(self, names):
        return self.stack.children[self.rng.choice(names)]

    @contextmanager
    def killed(self, names):
        child = self.child(names)
        child.kill()
        yield
        child.start()

    def kill_worker(self):
        return self.killed(WORKERS)

    def kill_gateway(self):
        return self.killed(GATEWAYS)

    def kill_broker(self):
        return self.killed(["broker"])

    def kill_function(self):
        return self.killed(["inference"])

    @contextmanager
    def wipe_table(self):
        self.stack.client("dynamodb").delete_item(
            TableName=loopback.TABLE, Key={"site": {"S": loopback.SITE}}
        )
        yield

    @contextmanager
    def cut_uplink(self):
        self.uplink.cut = True
        yield
        self.uplink.cut = False

    @contextmanager
    def throttle_uplink(self):
        self.uplink.bytes_per_s = 60_000
        yield
        self.uplink.bytes_per_s = None

    @contextmanager
    def freeze_worker(self):
        process = self.child(WORKERS).process
        process.send_signal(signal.SIGSTOP)
        yield
        process.send_signal(signal.SIGCONT)

    @contextmanager
    def unplug_worker(self):
        """Cut a worker off from the gateways, while it still hears the broker."""
        flag = self.stack.folder / f"{self.rng.choice(WORKERS)}.unplugged"
        flag.touch()
        yield
        flag.unlink()

    @contextmanager
    def fill_disk(self):
        """Past a file size limit, writes fail part of the way through, as on a full disk."""
        pid, unlimited = self.child(GATEWAYS).process.pid, resource.RLIM_INFINITY
        resource.prlimit(
            pid, resource.RLIMIT_FSIZE, (self.rng.choice((0, 3_000, 100_000)), unlimited)
        )
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))

    @contextmanager
    def damage_chunks(self):
        self.spoil(
            "scan.zarr/*/c.*",
            lambda content: self.rng.choice((None, content[:-9], content[:-40] + bytes(40))),
        )
        yield

    @contextmanager
    def damage_results(self):
        """Replace a result with valid labels from another input, as if it were misdirected."""

        def foreign(content):
            result = SlabResult.from_bytes(content)
            blank = zlib.compress(bytes(len(zlib.decompress(result.zipped))))
            return result.model_copy(update={"input_sha256": "0" * 64, "zipped": blank}).to_bytes()

        self.spoil("labels/*", foreign)
        yield

    def spoil(self, pattern, change):
        """Apply `change` to one file of a job that is being computed, as soon as there is one."""
        deadline = monotonic() + 10
        while monotonic() < deadline:
            data = self.rng.choice(self.gateways)
            for job in data.journal.undelivered("computing")[-1:]:
                with suppress(IndexError, OSError, zlib.error, pandfog.PandfogError):
                    path = self.rng.choice(sorted(data.job(job.id).glob(pattern)))
                    content = change(path.read_bytes())
                    return path.unlink() if content is None else path.write_bytes(content)
            sleep(0.01)
        return None


FAULTS = [
    name
    for name in vars(Chaos)
    if name not in ("child", "killed", "spoil") and not name.startswith("_")
]


def run_agent(settings):
    """Run an agent with the hooks for `unplug_worker` and `--sabotage`."""
    from pandfog_edge.fog import lan_client
    from pandfog_infra.loopback.agent import run

    request = lan_client._request

    def request_unless_unplugged(*arguments):
        if Path(settings).with_suffix(".unplugged").exists():
            raise lan_client.UnreachableError
        return request(*arguments)

    lan_client._request = request_unless_unplugged
    if os.environ["SABOTAGE"] == "verification":
        from pandfog_edge.jobs.job_files import JobFiles

        verify = JobFiles.verify
        JobFiles.verify = lambda self, result, slab: verify(
            self,
            result.model_copy(update={"input_sha256": self.store.contents.slab_sha256[slab]}),
            slab,
        )
    elif os.environ["SABOTAGE"] == "journal":
        from pandfog_edge.jobs.journal import Journal

        undelivered = Journal.undelivered
        Journal.undelivered = lambda self, *states, **_: (
            [] if states == ("computing",) else undelivered(self, *states)
        )
    run(settings)


def inject_faults(chaos, hold_s, stop, done):
    """Start two threads that inject every fault repeatedly until `stop` is set, and return them."""

    def hold(name):
        with getattr(chaos, name)():
            sleep(chaos.rng.uniform(*hold_s) if not name.startswith(("damage", "wipe")) else 0.2)
        done[name] += 1

    def lane(names):
        while not stop.is_set():
            for name in chaos.rng.sample(names, len(names)):
                if not stop.is_set():
                    hold(name)
                    stop.wait(hold_s[0])

    # Faults that act on the same process or link share a lane.
    aimed_at_agents = [name for name in FAULTS if name.endswith(("worker", "gateway", "disk"))]
    lanes = [
        threading.Thread(target=lane, args=(n,))
        for n in (aimed_at_agents, sorted(set(FAULTS) - set(aimed_at_agents)))
    ]
    for thread in lanes:
        thread.start()
    return lanes


def make_scans(folder, count):
    scans = {}
    for seed in range(count):
        path = write_nifti(
            folder / f"phantom-{seed}.nii.gz", *chest_phantom(seed, slices=34 + 3 * seed, side=160)
        )
        scans[path] = pandfog.segment(path)
    return scans


def problem_with(data, job_id, expected):
    job = data.journal.get(job_id)
    if not job or job.state != "done" or not job.delivered:
        return f"lost: {job and (job.state, job.error)}"
    folder = data.delivered_copy(job)
    same = (
        np.array_equal(nib.load(folder / f"{m}.nii.gz").dataobj, getattr(expected, m))
        for m in ("lungs", "lesions")
    )
    return None if all(same) else "masks differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sabotage", choices=("verification", "journal"), default="")
    arguments = parser.parse_args()
    count, hold_s, patience_s = (12, (0.7, 1.5), 60) if arguments.quick else (200, (1, 8), 120)
    os.environ |= {
        "SABOTAGE": arguments.sabotage,
        "PYTHONPATH": str(Path(__file__).resolve().parent),
    }
    loopback.AGENT = "faults:run_agent"
    rng, started = random.Random(arguments.seed), monotonic()
    injected, stop = Counter(), threading.Event()
    with (
        TemporaryDirectory() as name,
        loopback.LoopbackStack(Path(name), SitePolicy(target_s=0.7), heartbeat_s=1) as stack,
        Uplink(stack.endpoint) as uplink,
    ):
        clinic = {"cloud": {"endpoint": uplink.endpoint}}
        for worker in WORKERS:
            stack.start_worker(worker, **clinic)
        gateways = [stack.start_gateway(gateway, agent=clinic, stall_s=3) for gateway in GATEWAYS]
        scans, jobs = make_scans(Path(name), 3 if arguments.quick else 8), []
        for data in gateways:
            stack.wait_for_fleet(data, len(WORKERS))
        lanes = inject_faults(Chaos(stack, uplink, gateways, rng), hold_s, stop, injected)

        def wait_until_undelivered(at_most):
            deadline = monotonic() + patience_s
            while sum(not data.journal.get(job).delivered for data, job, _ in jobs[-50:]) > at_most:
                if monotonic() > deadline:
                    return False
                sleep(0.1)
            return True

        try:
            while len(jobs) < count or len(injected) < len(FAULTS):
                if not wait_until_undelivered(IN_FLIGHT - 1):
                    break
                data, path = rng.choice(gateways), rng.choice(list(scans))
                jobs.append((data, take_in(data, path, urgent=rng.random() < 0.1).id, scans[path]))
        finally:
            stop.set()
            for thread in lanes:
                thread.join()
        wait_until_undelivered(0)
        problems = []
        for data, job, expected in jobs:
            if problem := problem_with(data, job, expected):
                problems.append((job, problem))
        slabs = sum((Counter(data.journal.get(job).slabs_by) for data, job, _ in jobs), Counter())
    print(f"faults: {dict(sorted(injected.items()))}\nslabs by: {dict(sorted(slabs.items()))}")
    for job, problem in problems:
        print(f"{job}: {problem}")
    print(
        f"{len(jobs)} scans, {len(problems)} lost or wrong, {injected.total()} faults, "
        f"{monotonic() - started:.0f} s"
    )
    return bool(problems) or len(jobs) < count


if __name__ == "__main__":
    sys.exit(main())
