"""The coordinator's side of the network: a SuperLink over TLS that admits only enrolled sites."""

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
    """Parse `host:port`, or raise a `SettingsError`. IPv6 addresses are not accepted."""
    try:
        parts = urlsplit(f"//{address.strip().removeprefix('https://')}")
        if parts.hostname and parts.port and ":" not in parts.hostname:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise SettingsError(
        f"'{address}' is not a valid address",
        "Write a name or an IPv4 address, and a port, such as coordinator.example.org:9092.",
    )


def certify(folder: Path, host: str) -> Path:
    """Write the certificate that the sites need, and return the file that also holds its key.

    The certificate is generated once for each host name.
    """
    identity = folder / f"tls-{folder_name(host)}.pem"
    if not identity.exists():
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
    """A Flower grid that reports why a site did not reply, and polls more often.

    It polls every `POLL_S` seconds, where Flower waits three.
    """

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
    """Run a SuperLink in a child process, and yield the grid that reaches its sites.

    Args:
        folder: Where the certificate, secrets and log go.
        address: The `host:port` that sites connect to. The SuperLink listens on loopback for a
            loopback address, and otherwise on every interface.
        keys: The public keys of the sites to admit, by name.
        say: Called with each progress message.
        watch: Called repeatedly during waits. It may raise an error to end one.
    """
    host, port = split_address(address)
    interface = LOOPBACK if host in (LOOPBACK, "localhost") else "0.0.0.0"
    try:
        socket.create_server((interface, port)).close()
    except OSError as error:
        raise SettingsError(
            f"Can't listen on port {port} ({error.strerror})", "Choose another in --address."
        ) from error
    identity, certificate = certify(folder, host), (folder / CERTIFICATE).read_bytes()
    sites = folder / ".superlink-keys.json"
    sites.write_text(json.dumps(keys))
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
