"""Puts a box's parts together from its settings, runs them, and drains them."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client import start_http_server

from pandfog.errors import FogError
from pandfog.fog.settings import AgentSettings
from pandfog.process.cores import limit_cores
from pandfog_edge.loops import Loop
from pandfog_edge.telemetry import log, start_logging

if TYPE_CHECKING:
    from pandfog_edge.fog.broker_link import BrokerLink

DRAIN_S = 60.0


def serve(settings: AgentSettings) -> None:
    """Run until SIGTERM or Ctrl-C."""
    start_logging()
    os.umask(
        os.umask(0o077) | 0o007
    )  # nothing that it writes is for other users; the group keeps what it has
    limit_cores(settings.worker.cores if settings.worker else None)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with running(settings):
        while not stop.wait(0.5):
            pass


@contextmanager
def running(settings: AgentSettings) -> Iterator[None]:
    """On the way out the doors close first; then each loop ends the step that it is in. The journal holds the rest."""
    loops: list[Loop] = []
    with ExitStack() as parts, ExitStack() as draining, ExitStack() as doors:
        link = None
        if settings.cloud:
            from pandfog_edge.fog.broker_link import BrokerLink

            link = BrokerLink(settings.name, settings.cloud)
            loops.append(link.loop)
        if settings.gateway:  # a box that is only a worker never loads this, and so stays small
            from pandfog_edge.assembly import assemble

            loops += assemble(settings, link, parts, doors)
        if settings.worker and link:
            loops += _worker(settings.name, link, parts)
        if settings.metrics_port is not None:
            _serve_metrics(settings, parts)
        draining.callback(_drain, loops)
        for loop in loops:
            loop.start()
        log(
            "started",
            agent=settings.name,
            gateway=bool(settings.gateway),
            worker=bool(settings.worker),
        )
        yield
    log("stopped", agent=settings.name)


def _worker(name: str, link: BrokerLink, parts: ExitStack) -> list[Loop]:
    from pandfog_edge.fog.worker import Worker

    worker = Worker(name, link)

    @parts.callback
    def leave() -> None:
        with suppress(Exception):  # the broker will miss its heartbeats
            if link.up:
                worker.leave()

    return worker.loops


def _serve_metrics(settings: AgentSettings, parts: ExitStack) -> None:
    try:
        server, _ = start_http_server(settings.metrics_port or 0, str(settings.metrics_listen))
    except OSError as error:
        raise FogError(
            f"Metrics can't be served ({error.strerror})", "Change metrics_port."
        ) from error
    parts.callback(server.server_close)
    parts.callback(server.shutdown)


def _drain(loops: list[Loop]) -> None:
    for loop in loops:
        loop.stop()
    deadline = monotonic() + DRAIN_S
    for loop in loops:
        loop.join(max(0, deadline - monotonic()))
