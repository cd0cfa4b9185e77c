"""Simulate a clinic's peak hour in SimPy, under two placement policies.

One is the real adjudication, and the other is the least-loaded dispatch of the PANDFOG paper
(docs/papers.md). The clinic has one laptop, three Pis that are five times slower, and a 10 Mbit/s
uplink. Scans of 60 to 600 slices arrive at random. Both policies have the same cloud, uplink,
target time and message delays. Least-loaded dispatch gives a whole scan to the worker with the
least work waiting, or to the cloud if that worker would miss the target and the cloud is sooner.

    python benchmarks/simulation.py
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import simpy

import prices
from pandfog.fog.messages import (
    MAX_OFFERED_JOBS,
    Address,
    Assign,
    Heartbeat,
    Offer,
    OfferedJob,
    Plan,
)
from pandfog.fog.names import CLOUD
from pandfog.fog.policy import CloudSpeed, SitePolicy
from pandfog.inference.slab import SLAB_SLICES
from pandfog_edge.fog.offers import GAP_S, REPEAT_S
from pandfog_functions.broker.adjudication import CLOUD_STAYS_WARM_S, Site, adjudicate
from pandfog_functions.broker.schedule import Schedule

SLAB_MEGAPIXELS, SLAB_BYTES = SLAB_SLICES * 256 * 288 / 1e6, 900_000
SPEEDS = {"laptop": 8.0, "pi-1": 1.6, "pi-2": 1.6, "pi-3": 1.6}
UPLINK_BYTES_PER_S, HOP_S, HOUR_S, HEARTBEAT_S = 10e6 / 8, 0.05, 3600, 30
SITE = Site("clinic", SitePolicy(), CloudSpeed())
ADDRESS = Address(host="gateway", port=1, fingerprint="0" * 64)
SEEDS = range(5)


@dataclass
class Scan:
    name: str
    arrived_at: float
    waiting: set
    uploaded: set = field(default_factory=set)


class Clinic:
    """The workers, the uplink and the cloud. Each slab takes its predicted time, within 20 %."""

    def __init__(self, load, seed):
        self.world = simpy.Environment()
        self.arrivals, self.jitter = random.Random(seed), random.Random(seed)
        self.workers = {name: simpy.PriorityResource(self.world) for name in SPEEDS}
        self.uplink = simpy.PriorityResource(self.world)
        self.functions = simpy.Resource(self.world, SITE.cloud.concurrency)
        self.scans, self.times_s, self.slabs_by, self.warm_at = {}, [], Counter(), None
        self.world.process(self.arrive(load))

    def run(self):
        self.world.run(HOUR_S)
        while self.scans:
            self.world.run(self.world.now + 60)
        return self

    def arrive(self, load):
        per_s = (
            load
            * sum(SPEEDS.values())
            / (SLAB_MEGAPIXELS * np.mean(np.ceil(np.arange(60, 601) / SLAB_SLICES)))
        )
        while True:
            yield self.world.timeout(self.arrivals.expovariate(per_s))
            if self.world.now >= HOUR_S:
                return
            slabs = -(-self.arrivals.randint(60, 600) // SLAB_SLICES)
            scan = Scan(f"{self.arrivals.getrandbits(128):032x}", self.world.now, set(range(slabs)))
            self.scans[scan.name] = scan
            self.on_arrival(scan)

    def take(self, seconds):
        return self.world.timeout(seconds * self.jitter.uniform(0.8, 1.2))

    def compute(self, worker, scan, slab, rank):
        with self.workers[worker].request(rank) as turn:
            yield turn
            if slab in scan.waiting:
                yield self.take(SLAB_MEGAPIXELS / SPEEDS[worker])
                self.finish(scan, slab, worker)

    def upload(self, scan, slab, rank):
        with self.uplink.request(rank) as turn:
            yield turn
            if slab in scan.waiting - scan.uploaded:
                yield self.take(SLAB_BYTES / UPLINK_BYTES_PER_S)
                scan.uploaded.add(slab)
                self.on_upload(scan, slab)

    def invoke(self, scan, slab):
        with self.functions.request() as turn:
            yield turn
            cold = self.warm_at is None or self.world.now - self.warm_at > CLOUD_STAYS_WARM_S
            yield self.take(
                cold * SITE.cloud.cold_start_s + SLAB_MEGAPIXELS / SITE.cloud.megapixels_per_s
            )
            self.warm_at = self.world.now
        yield self.take(SITE.cloud.overhead_s)
        self.finish(scan, slab, CLOUD)

    def finish(self, scan, slab, by):
        self.slabs_by[by] += 1
        if scan.waiting == {slab}:
            self.times_s.append(self.world.now - self.scans.pop(scan.name).arrived_at)
            self.on_result()
        scan.waiting.discard(slab)

    def later(self, delay_s, *steps):
        def delayed():
            yield self.world.timeout(delay_s)
            for step in steps:
                self.world.process(step)

        self.world.process(delayed())

    def on_result(self):
        pass


class LeastLoaded(Clinic):
    def on_arrival(self, scan):
        backlog_s = {
            name: (len(worker.queue) + worker.count) * SLAB_MEGAPIXELS / SPEEDS[name]
            for name, worker in self.workers.items()
        }
        chosen = min(backlog_s, key=backlog_s.get)  # the laptop wins a tie
        edge_s = backlog_s[chosen] + len(scan.waiting) * SLAB_MEGAPIXELS / SPEEDS[chosen]
        uploads = len(self.uplink.queue) + len(scan.waiting)
        cloud_s = uploads * SLAB_BYTES / UPLINK_BYTES_PER_S + SITE.cloud.cold_start_s
        rank, slabs = self.world.now, sorted(scan.waiting)
        if edge_s > SITE.policy.target_s and cloud_s < edge_s:
            self.later(2 * HOP_S, *(self.upload(scan, slab, rank) for slab in slabs))
        else:
            self.later(2 * HOP_S, *(self.compute(chosen, scan, slab, rank) for slab in slabs))

    def on_upload(self, scan, slab):
        self.later(2 * HOP_S, self.invoke(scan, slab))


class Adjudicated(Clinic):
    def __init__(self, load, seed):
        super().__init__(load, seed)
        self.schedule, self.news, self.heard, self.answers = Schedule(), self.world.event(), 0, 0
        self.world.process(self.beat())
        self.world.process(self.offer())

    def on_arrival(self, *_):
        if not self.news.triggered:
            self.news.succeed()

    on_upload = on_result = on_arrival

    def beat(self):
        while True:
            for name, speed in SPEEDS.items():
                self.tell(
                    Heartbeat(
                        agent=name, boot="0" * 32, megapixels_per_s=speed, interval_s=HEARTBEAT_S
                    )
                )
            self.tell(self.snapshot(wants_fleet=True))
            yield self.world.timeout(HEARTBEAT_S)

    def offer(self):
        while True:
            yield self.news | self.world.timeout(REPEAT_S) if self.scans else self.news
            self.news = self.world.event()
            self.tell(self.snapshot())
            yield self.world.timeout(GAP_S)

    def snapshot(self, wants_fleet=False):
        jobs = [
            OfferedJob(
                job=scan.name,
                token=scan.name,
                model="0" * 64,
                waited_s=self.world.now - scan.arrived_at,
                slab_megapixels=SLAB_MEGAPIXELS,
                slab_bytes=SLAB_BYTES,
                waiting=sorted(scan.waiting),
                uploaded=sorted(scan.uploaded & scan.waiting),
            )
            for scan in list(self.scans.values())[:MAX_OFFERED_JOBS]
        ]
        return Offer(
            agent="gateway",
            boot="0" * 32,
            address=ADDRESS,
            uplink_bytes_per_s=UPLINK_BYTES_PER_S,
            jobs=jobs,
            wants_fleet=wants_fleet,
        )

    def tell(self, message):
        outcome = adjudicate(self.schedule, message, self.world.now, SITE)
        self.schedule, steps = outcome.schedule, []
        self.heard, self.answers = self.heard + 1, self.answers + len(outcome.to_agents)
        for agent, answer in outcome.to_agents:
            if isinstance(answer, Assign):
                steps += [
                    self.compute(agent, self.scans[answer.job], slab, answer.rank)
                    for slab in answer.slabs
                ]
            elif isinstance(answer, Plan):
                steps += [
                    self.upload(self.scans[answer.job], slab, answer.rank) for slab in answer.upload
                ]
        steps += [
            self.invoke(self.scans[invoke.job], slab)
            for invoke in outcome.to_function
            for slab in invoke.slabs
        ]
        self.later(2 * HOP_S, *steps)

    def broker_usd(self):
        """Return the broker's cost so far.

        Each message is sent, received and deleted. It takes 30 ms of a 512 MB function, which reads
        and writes one item of under 1 KB.
        """
        function = prices.LAMBDA_REQUEST + 0.03 * 0.5 * prices.ARM_GB_S
        table = prices.TABLE_READ + prices.TABLE_WRITE_KB
        return (
            self.heard * (3 * prices.FIFO_REQUEST + function + table)
            + self.answers * 3 * prices.SQS_REQUEST
        )


def p95_s(policy, load, seeds=SEEDS):
    return np.percentile(
        [seconds for seed in seeds for seconds in policy(load, seed).run().times_s], 95
    )


def main():
    ours, theirs = p95_s(Adjudicated, 0.7), p95_s(LeastLoaded, 0.7)
    print(
        f"At 70 % load, 95th percentile: {ours:.1f} s against {theirs:.1f} s; "
        f"ratio {ours / theirs:.2f} (target 0.5)"
    )
    for load in (0.2, 0.7, 0.9, 1.0, 1.1, 1.5, 3.0):
        clinic = Adjudicated(load, 0).run()
        share = clinic.slabs_by[CLOUD] / clinic.slabs_by.total()
        print(
            f"load {load:4.0%}: cloud {share:5.1%}, "
            f"95th percentile {np.percentile(clinic.times_s, 95):5.0f} s",
            flush=True,
        )
    idle, quiet = Adjudicated(1e-9, 0).run(), Adjudicated(0.02, 0).run()
    a_scan = (quiet.broker_usd() - idle.broker_usd()) / len(quiet.times_s)
    # Five agents each keep a 20 s long poll open, and Lambda keeps five on the site's queue.
    polling = 730 * 180 * 5 * (prices.SQS_REQUEST + prices.FIFO_REQUEST)
    month = 730 * idle.broker_usd() + polling + 30 * 100 * a_scan
    print(
        "The broker for 1,000 sites of five devices and 100 scans a day: "
        f"${1000 * month:,.0f} a month"
    )
    return bool(ours > 0.5 * theirs)


if __name__ == "__main__":
    sys.exit(main())
