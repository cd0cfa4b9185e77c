"""The real adjudication, board and journal, on a network that loses, repeats and reorders, with
restarts.
"""

from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pandfog.fog.messages import Address, Assign, Heartbeat, Invoke, Offer, Plan
from pandfog.fog.names import CLOUD
from pandfog.fog.policy import CloudSpeed, SitePolicy
from pandfog_edge.jobs.board import Board, Progress
from pandfog_edge.jobs.job import Job
from pandfog_edge.jobs.journal import Journal
from pandfog_functions.broker.adjudication import Site, adjudicate
from pandfog_functions.broker.schedule import Schedule

WORKERS, STALL_S = ("a", "b"), 45
ADDRESS = Address(host="g", port=1, fingerprint="0" * 64)
picks = st.integers(0, 10**6)


class Fog(RuleBasedStateMachine):
    @initialize(
        cloud=st.sampled_from(("never", "fallback", "always")),
        ending=st.sampled_from(("heals", "stays dead")),
    )
    def begin(self, cloud, ending):
        self.site, self.ending = (
            Site("s", SitePolicy(cloud=cloud, target_s=3), CloudSpeed()),
            ending,
        )
        self.folder, self.now, self.schedule, self.journal = (
            TemporaryDirectory(),
            0.0,
            Schedule(),
            None,
        )
        self.slabs, self.results, self.network = {}, {}, []
        self.queues, self.boots = (
            {name: [] for name in WORKERS},
            {name: token_hex(16) for name in WORKERS},
        )
        self.restart_gateway()

    @rule(slabs=st.integers(1, 9), urgent=st.booleans())
    def accept_scan(self, slabs, urgent):
        job = self.journal.start_computing(
            self.journal.add(Job(name="", urgent=urgent)).id, "0" * 64
        )
        self.slabs[job.id], self.results[job.id] = slabs, {}
        self.board.add(Progress(job, slabs, 1, 1000, self.now, self.now))

    @rule(torn=st.booleans())
    def restart_gateway(self, torn=False):
        if self.journal:
            self.journal.close()
        self.journal, self.board, self.boot = (
            Journal(Path(self.folder.name, "journal")),
            Board(),
            token_hex(16),
        )
        for job in self.journal.undelivered("computing"):
            if torn and self.results[job.id]:
                self.results[job.id].popitem()
            self.board.add(
                Progress(
                    job, self.slabs[job.id], 1, 1000, self.now, self.now, dict(self.results[job.id])
                )
            )

    @rule(name=st.sampled_from(WORKERS))
    def restart_worker(self, name):
        self.queues[name], self.boots[name] = [], token_hex(16)

    @rule()
    def wipe_table(self):
        self.schedule = Schedule()

    @rule(seconds=st.sampled_from((0.1, 3, 20, 200)))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def speak(self):
        self.network += [
            ("broker", Heartbeat(agent=n, boot=b, megapixels_per_s=1, interval_s=30))
            for n, b in self.boots.items()
        ]
        offer = Offer(
            agent="g",
            boot=self.boot,
            address=ADDRESS,
            uplink_bytes_per_s=1e6,
            jobs=self.board.offered(self.now),
        )
        self.network.append(("broker", offer))

    @precondition(lambda self: self.network)
    @rule(
        pick=picks,
        fate=st.sampled_from(
            ("arrives", "arrives", "is repeated", "is lost", "crashes the broker")
        ),
    )
    def carry(self, pick, fate):
        index = pick % len(self.network)
        to, message = self.network[index] if fate == "is repeated" else self.network.pop(index)
        if fate == "is lost":
            return
        if to == "broker":
            outcome = adjudicate(self.schedule, message, self.now, self.site)
            self.schedule = outcome.schedule
            if fate != "crashes the broker":  # between storing and sending
                self.network += [
                    *outcome.to_agents,
                    *((CLOUD, invoke) for invoke in outcome.to_function),
                ]
        elif isinstance(message, Assign):
            self.queues[to] += [(message.job, slab) for slab in message.slabs]
        elif isinstance(message, Plan):
            for slab in message.upload:
                self.board.slab_uploaded(message.job, slab, self.now)
        elif isinstance(message, Invoke):
            self.record(message.job, *message.slabs, CLOUD)

    @rule()
    def flow(self):
        while self.network:
            self.carry(0, "arrives")

    @rule(name=st.sampled_from(WORKERS))
    def work(self, name):
        if self.queues[name]:
            self.record(*self.queues[name].pop(0), name)

    def record(self, job_id, slab, by):
        if (progress := self.board.get(job_id)) and slab in progress.waiting:
            self.results[job_id][slab] = by
            self.board.slab_done(job_id, slab, by, None if by == "g" else self.now)

    @rule()
    def finish(self):
        for progress in self.board.jobs():
            if not progress.waiting:
                self.journal.end(progress.job.id, "done")
                self.board.remove(progress.job.id)

    @invariant()
    def never_means_never(self):
        held = [a.performer for job in self.schedule.jobs() for a in job.assignments]
        asked = [
            m
            for _, m in self.network
            if isinstance(m, Invoke) or (isinstance(m, Plan) and m.upload)
        ]
        assert self.site.policy.cloud != "never" or not (CLOUD in held or asked)

    @invariant()
    def no_slab_has_two_leases_and_each_has_a_reason(self):
        for job in self.schedule.jobs():
            slabs = [slab for held in job.assignments for slab in held.slabs]
            assert len(slabs) == len(set(slabs))
            assert all(held.reason for held in job.assignments)

    def teardown(self):
        """Every job ends: by the fog alone if it heals, and by the gateway alone if it does not."""
        if not hasattr(self, "folder"):
            return
        for _ in range(300):
            self.wait(1)
            if self.ending == "heals":
                self.speak()
                self.flow()
                self.never_means_never()
                for name in WORKERS:
                    self.work(name)
            else:
                for progress in self.board.stalled(self.now, STALL_S):
                    self.record(progress.job.id, progress.waiting[-1], "g")
            self.finish()
            if not self.board.jobs():
                break
        ended = {job: (self.journal.get(job).state, len(self.results[job])) for job in self.slabs}
        self.journal.close()
        self.folder.cleanup()
        assert ended == {job: ("done", slabs) for job, slabs in self.slabs.items()}


TestFog = Fog.TestCase
TestFog.settings = settings(max_examples=120, stateful_step_count=60)
