"""The operator's access to AWS: a session with their credentials, and a stack's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from pandfog.errors import FogError

BUCKET_OUTPUT, INBOX_OUTPUT = "Bucket", "InboxBucket"
QUEUE_OUTPUT, DEFINITION_OUTPUT, LOGS_OUTPUT = "JobQueue", "JobDefinition", "LogGroup"


@contextmanager
def aws_session(doing: str, region: str | None) -> Iterator[boto3.Session]:
    """Yield a session, and turn AWS errors in the block into a `FogError` that names `doing`."""
    try:
        yield boto3.Session(region_name=region)
    except (BotoCoreError, ClientError) as error:
        raise FogError(
            f"{doing} failed: {error}", "Check your AWS credentials, and --region."
        ) from error


def stack_outputs(session: boto3.Session, stack: str, *wanted: str) -> list[str]:
    """Return a deployed stack's outputs in the order given. Raise `FogError` if any is missing."""
    fix = (
        "Check --region, --fleet and --stack, or deploy it: docs/cloud.md says what cdk.json needs."
    )
    try:
        (found,) = session.client("cloudformation").describe_stacks(StackName=stack)["Stacks"]
    except ClientError as error:
        if error.response["Error"]["Code"] != "ValidationError":
            raise
        raise FogError(f"There is no stack {stack} in {session.region_name}", fix) from error
    outputs = {output["OutputKey"]: output["OutputValue"] for output in found.get("Outputs", [])}
    if absent := [key for key in wanted if key not in outputs]:
        raise FogError(f"The stack {stack} has no output {absent[0]}", fix)
    return [outputs[key] for key in wanted]
