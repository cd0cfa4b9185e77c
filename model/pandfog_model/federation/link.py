"""The coordinator's side of the network: a SuperLink under TLS that admits only the sites it was given."""

import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from time import monotonic, sleep
from urllib.parse import urlsplit

from flwr.app import Message
from flwr.common.serde import run_from_proto
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.runtime_pb2 import PullTaskInputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from pandfog.errors import SettingsError
from pandfog.process.certificates import self_signed
from pandfog.process.children import LOOPBACK, Child
from pandfog.results.folder import folder_name
from pandfog.storage.ownership import write_output
from pandfog_model.federation.keys import write_secret
from pandfog_model.federation.runtime import POLL_S, Runtime

CERTIFICATE = "coordinator.crt"


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip().removeprefix('https://')}")
        if parts.hostname and parts.port and ":" not in parts.hostname:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise SettingsError(
        f"'{address}' is no address",
        "Write a name or an IPv4 address, and a port, such as coordinator.example.org:9092.",
    )


def certify(folder: Path, host: str) -> Path:
    """Write the certificate that the sites need, made once for each host name. Returns the file with its key."""
    if not (identity := folder / f"tls-{folder_name(host)}.pem").exists():
        write_secret(
            identity, b"".join(self_signed("pandfog-coordinator", sorted({host, LOOPBACK})))
        )
    certificate, end, _ = identity.read_bytes().partition(b"-----END CERTIFICATE-----\n")
    write_output(folder / CERTIFICATE, certificate + end, _is_one_of_ours)
    return identity


def _is_one_of_ours(certificate: Path) -> bool:
    content = certificate.read_bytes()
    return any(
        identity.read_bytes().startswith(content)
        for identity in certificate.parent.glob("tls-*.pem")
    )


class _Grid(HttpGrid):
    """Says why a site gave no answer, and sleeps a fifth of a second between looks, where Flower sleeps three."""

    say: Callable[[str], None]
    watch: Callable[[], None]
    names: dict[int, str]

    def get_nodes(self) -> Iterable[NodeInfo]:
        self.watch()
        nodes = list(super().get_nodes())
        self.names |= {node.node_id: node.name for node in nodes}
        return nodes

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages, replies, deadline = list(messages), [], monotonic() + (timeout or float("inf"))
        sites = [self.names[message.metadata.dst_node_id] for message in messages]
        waiting = dict(zip(self.push_messages(messages), sites, strict=True))
        while waiting and monotonic() < deadline:
            sleep(POLL_S)
            self.watch()
            for reply in self.pull_messages(list(waiting)):
                site = waiting.pop(reply.metadata.reply_to_message_id)
                replies.append(reply)
                if reply.has_error():
                    self.say(f"{site} is left out: {reply.error.reason}")
        for site in waiting.values():
            self.say(f"{site} is left out: it gave no answer in {timeout:g} s")
        return replies


@contextmanager
def superlink(
    folder: Path,
    address: str,
    keys: Mapping[str, str],
    say: Callable[[str], None],
    watch: Callable[[], None] = lambda: None,
) -> Iterator[HttpGrid]:
    """Listens on loopback for a loopback address, or else on every interface. `watch` may raise, to end a wait."""
    host, port = split_address(address)
    interface = LOOPBACK if host in (LOOPBACK, "localhost") else "0.0.0.0"
    try:
        socket.create_server((interface, port)).close()
    except OSError as error:
        raise SettingsError(
            f"Can't listen on port {port} ({error.strerror})", "Choose another in --address."
        ) from error
    identity, certificate = certify(folder, host), (folder / CERTIFICATE).read_bytes()
    (sites := folder / ".superlink-keys.json").write_text(json.dumps(keys))
    runtime = Runtime(port, folder, certificate)
    tls = (f"--ssl-{name}={identity}" for name in ("certfile", "keyfile", "ca-certfile"))
    arguments = str(sites), f"--host={interface}", *runtime.arguments, *tls
    child = Child(
        folder, "superlink", os.environ, "pandfog_model.federation.flower:superlink", *arguments
    )

    def watch_all() -> None:
        child.require_alive()
        watch()

    try:
        while not (token := runtime.next_token(TaskType.SERVER_APP)):
            watch_all()
            sleep(POLL_S)
        with (
            runtime.task(token) as client,
            closing(_Grid(runtime.address, False, certificate, token=token)) as grid,
        ):
            given = client.PullTaskInput(PullTaskInputRequest())
            TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
            TaskIdentity.node_id = given.context.node_id
            grid.set_run(run_from_proto(given.run))
            grid.say, grid.watch, grid.names = say, watch_all, {}
            grid._retry_invoker.max_time = 30
            yield grid
    finally:
        child.kill()
