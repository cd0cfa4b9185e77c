"""The entry points of Flower's two processes, the SuperNode and the SuperLink.

Both run with `--isolation process`, so neither starts an app's code. A site therefore runs only the
release that it installed, and never code that a coordinator sends.
"""

import json
import sys
from pathlib import Path

from pandfog.process.children import LOOPBACK

APP = b"""
[project]
name = "pandfog"
version = "1.0.0"
[tool.flwr.app]
publisher = "pandfog"
components = { serverapp = "unused:app", clientapp = "unused:app" }
"""
"""A placeholder, because Flower requires every run to have an app."""


def supernode(*arguments: str) -> None:
    """Run `flower-supernode` with these arguments."""
    from flwr.supernode.cli import flower_supernode

    sys.argv = ["flower-supernode", "--isolation=process", *arguments]
    flower_supernode()


def superlink(sites_file: str, *arguments: str) -> None:
    """Run `flower-superlink` without its Control API, with the sites and the run registered.

    That API shares the sites' port and asks for no credentials, so anyone could use it to enrol as
    a site. `sites_file` is a JSON file of public keys by site name.
    """
    import uvicorn
    from flwr.cli.build import build_fab_from_files
    from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
    from flwr.proto.fab_pb2 import Fab
    from flwr.superlink.auth_plugin.noop_auth_plugin import NoOpControlAuthnPlugin
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app
    from flwr.superlink.servicer.control.control_handlers import register_node, start_run
    from starlette.responses import Response
    from starlette.types import Receive, Scope, Send

    sys.argv = ["flower-superlink", "--isolation=process", "--enable-supernode-auth", *arguments]
    config = _parse_superlink_lifespan_config()
    app = create_app(config, SuperLinkLifespan)
    state = app.state.linkstate_factory.state()
    _, owner = NoOpControlAuthnPlugin().validate_tokens_in_metadata([])
    assert owner
    for name, key in json.loads(Path(sites_file).read_bytes()).items():
        register_node(RegisterNodeRequest(public_key=key.encode(), name=name), owner, state)
    start_run(
        StartRunRequest(fab=Fab(content=build_fab_from_files({"pyproject.toml": APP})[0])),
        owner,
        state,
        None,
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        path, local = scope.get("path", ""), scope.get("client", [""])[0] == LOOPBACK
        allowed = (
            scope["type"] == "lifespan"
            or path.startswith("/v1/fleet/")
            or (local and path.startswith("/v1/runtime/"))
        )
        await (app if allowed else Response(status_code=404))(scope, receive, send)

    uvicorn.run(
        guarded,
        host=config.host,
        port=config.port,
        ssl_keyfile=config.ssl_keyfile,
        ssl_certfile=config.ssl_certfile,
        access_log=False,
        proxy_headers=False,
    )
