"""Commands for the cloud tier's operator, who has AWS credentials."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pandfog.errors import OutputError, SettingsError
from pandfog.fog import DEFAULT_FLEET
from pandfog_cli.options import Fleet, Region

if TYPE_CHECKING:
    from pandfog_infra.enrolment import Devices

Site = Annotated[str, typer.Option(help="The site, as in cdk.json.")]
StackName = Annotated[
    str | None, typer.Option("--stack", help="The stack, if it is not named after the fleet.")
]


def enroll(
    name: Annotated[
        str, typer.Argument(help="The box's name, unique in its site: a-z, 0-9 and '-'.")
    ],
    site: Site,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The settings file to make; NAME.toml if not given."),
    ] = None,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="It takes scans, besides working on them.")
    ] = False,
    fleet: Fleet = DEFAULT_FLEET,
    stack: StackName = None,
    region: Region = None,
) -> None:
    """Give a box a certificate and its own queue, and write its settings file."""
    import tomli_w

    from pandfog_infra.account import aws_errors

    path = out or Path(f"{name}.toml")
    if os.path.lexists(path):
        raise OutputError(
            f"{path} exists, and may hold another box's key",
            "Move it, or name another file with -o.",
        )

    def write(cloud: dict[str, Any]) -> None:
        doors = {"gateway": {"watch": "inbox", "results": "results"}} if gateway else {}
        settings = tomli_w.dumps(
            {"name": name, **doors, "worker": {}, "cloud": cloud}, multiline_strings=True
        )
        try:
            with open(
                path, "x", encoding="utf-8", opener=lambda file, flags: os.open(file, flags, 0o600)
            ) as private:
                private.write(
                    f"# Holds this box's private key. More settings: pandfog agent --example\n{settings}"
                )
        except OSError as error:
            raise OutputError(
                f"{path} can't be written ({error.strerror})", "Name another file with -o."
            ) from error

    with aws_errors("Enrolling"):
        _devices(region, fleet, site, name).enroll(name, stack or fleet, write)
    print(
        f"Wrote {path}, which holds a private key. Move it to the box as pandfog.toml, then run `pandfog doctor`."
    )


def revoke(
    site: Site,
    name: Annotated[str | None, typer.Argument(help="The box's name.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every box of the site, before you remove it.")
    ] = False,
    fleet: Fleet = DEFAULT_FLEET,
    region: Region = None,
) -> None:
    """End a box's access. The credentials that it holds run out within 15 minutes."""
    from pandfog_infra.account import aws_errors

    if bool(name) == everything:
        raise SettingsError("Which box?", "Give its name or --all, and not both.")
    with aws_errors("Revoking"):
        devices = _devices(region, fleet, site, *filter(None, [name]))
        boxes = [name] if name else devices.names()
        for box in boxes:
            devices.revoke(box)
            print(f"Revoked {box}.")
    print(
        "Credentials already given run out within 15 minutes." if boxes else f"{site} has no boxes."
    )


def publish(
    bundle: Annotated[
        str,
        typer.Argument(help="A model bundle, 'shipped', or the SHA-256 of one published before."),
    ],
    bucket: Annotated[
        str | None, typer.Option(help="The cloud tier's bucket; else the stack's.")
    ] = None,
    fleet: Fleet = DEFAULT_FLEET,
    stack: StackName = None,
    region: Region = None,
) -> None:
    """Roll a model out to every site. Publishing an earlier hash rolls back."""
    import boto3

    from pandfog.fog.bucket import Bucket
    from pandfog_infra.account import BUCKET_OUTPUT, aws_errors, stack_outputs
    from pandfog_infra.publish import publish

    with aws_errors("Publishing"):
        session = boto3.Session(region_name=region)
        bucket = bucket or stack_outputs(session, stack or fleet, BUCKET_OUTPUT)[0]
        sha256, before = publish(Bucket(session.client("s3"), bucket), bundle)
    print(f"Published {sha256}. Gateways use it for new jobs within two minutes.")
    if before != sha256:
        print(f"To roll back: pandfog publish {before or 'shipped'} --bucket {bucket}")


def _devices(region: str | None, fleet: str, site: str, *boxes: str) -> Devices:
    import boto3

    from pandfog.fog.names import require_name
    from pandfog_infra.enrolment import Devices

    for name in (fleet, site, *boxes):
        require_name(name)
    return Devices(boto3.Session(region_name=region), fleet, site)
