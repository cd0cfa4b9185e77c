"""The gateway as a W3C Web Thing: its description, and its announcement by DNS-SD.

The Web of Things interface is from Singh et al. 2021, doi:10.1002/spe.3011.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from pandfog.fog.settings import Web
from pandfog.process.release import release
from pandfog.results.report import NOTICE
from pandfog_edge.web.auth.guard import TOKEN_PATH
from pandfog_edge.web.context import ContextDep

PATH, SERVICE = "/.well-known/wot", "_wot._tcp.local."
FILE = {"type": "string", "contentEncoding": "base64"}
OBJECT = {"type": "object"}
JOB_ID = {"job": {"type": "string", "description": "A job's id"}}

router = APIRouter(tags=["description"])


class ThingDescription(JSONResponse):
    media_type = "application/td+json"


@router.get(PATH, response_class=ThingDescription)
async def describe(request: Request, context: ContextDep) -> ThingDescription:
    """Get the gateway's Thing Description, in version 1.1 of the standard."""
    base = str(request.base_url)

    def form(path: str, scope: str, **more: Any) -> dict[str, Any]:
        return {
            "href": base + path,
            "scopes": scope,
            "contentType": "application/json",
        } | more

    def reading(description: str, path: str, **more: Any) -> dict[str, Any]:
        """Describe a read-only property."""
        return (
            OBJECT
            | {
                "description": description,
                "readOnly": True,
                "forms": [form(path, "read", op="readproperty")],
            }
            | more
        )

    def action(
        description: str, path: str, scope: str, method: str = "POST", **more: Any
    ) -> dict[str, Any]:
        """Describe an action on one job."""
        return {
            "description": description,
            "uriVariables": JOB_ID,
            "forms": [form(path, scope) | {"htv:methodName": method}],
        } | more

    def upload(description: str, path: str, answer: str, **more: Any) -> dict[str, Any]:
        """Describe an action whose input is a file in base64."""
        sending = form(
            f"{path}?base64=true",
            "submit",
            contentType="text/plain",
            response={"contentType": answer},
        )
        return {"description": description, "input": FILE, "forms": [sending]} | more

    oauth = {
        "scheme": "oauth2",
        "flow": "client",
        "token": base + TOKEN_PATH[1:],
        "scopes": ["read", "submit", "admin"],
    }
    listening = [
        form("events/next", "read", op="subscribeevent", subprotocol="longpoll"),
        form("events", "read", op="subscribeevent", subprotocol="sse"),
    ]
    return ThingDescription(
        {
            "@context": [
                "https://www.w3.org/2022/wot/td/v1.1",
                {"htv": "http://www.w3.org/2011/http#"},
            ],
            "@type": "Thing",
            "id": f"urn:pandfog:gateway:{context.gateway.name}",
            "title": f"PANDFOG gateway {context.gateway.name}",
            "description": NOTICE,
            "version": {"instance": release()},
            "base": base,
            "securityDefinitions": {"oauth": oauth},
            "security": "oauth",
            "links": [
                {"rel": "service-desc", "href": f"{base}openapi.json", "type": "application/json"},
                {"rel": "alternate", "href": base, "type": "text/html"},
            ],
            "properties": {
                "worklist": reading("The jobs, with those that most need attention first", "jobs"),
                "job": reading("One job's status", "jobs/{job}", uriVariables=JOB_ID),
                "report": reading(
                    "One job's figures", "jobs/{job}/files/report.json", uriVariables=JOB_ID
                ),
                "fleet": reading("The site's workers, and where jobs ran", "fleet"),
            },
            "actions": {
                "submit": upload(
                    "Measure a zip of DICOM, or a NIfTI file",
                    "jobs",
                    "application/json",
                    output=OBJECT,
                    synchronous=False,
                ),
                "labelSlice": upload(
                    "Segment one slice into a four-class mask",
                    "slices",
                    "image/png",
                    safe=True,
                    idempotent=True,
                ),
                "cancel": action("Cancel a job", "jobs/{job}/cancel", "submit"),
                "redo": action(
                    "Measure a job's scan again", "jobs/{job}/redo", "submit", output=OBJECT
                ),
                "delete": action(
                    "Remove a job, its scan and its result", "jobs/{job}", "admin", "DELETE"
                ),
            },
            "events": {
                "jobEnded": {
                    "description": "A job has ended, with or without a result",
                    "data": OBJECT,
                    "forms": listening,
                }
            },
        }
    )


@contextmanager
def announced(name: str, settings: Web, port: int) -> Iterator[None]:
    """Announce the gateway by DNS-SD for the duration of the `with` block."""
    from ifaddr import get_adapters
    from zeroconf import InterfaceChoice, ServiceInfo, Zeroconf

    everywhere = settings.listen.is_unspecified
    own = (
        str(address.ip) for adapter in get_adapters() for address in adapter.ips if address.is_IPv4
    )
    addresses = (
        [a for a in own if not a.startswith("127.")] if everywhere else [str(settings.listen)]
    )
    service = ServiceInfo(
        SERVICE,
        f"PANDFOG {name}.{SERVICE}",
        port,
        properties={
            "td": PATH,
            "type": "Thing",
            "scheme": "https" if settings.certificate else "http",
        },
        server=f"{name}.local.",
        addresses=list(map(socket.inet_aton, addresses)),
    )
    with Zeroconf(InterfaceChoice.All if everywhere else addresses) as zeroconf:
        zeroconf.register_service(service, allow_name_change=True)
        yield
