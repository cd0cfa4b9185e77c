"""The operator's way into AWS: their own credentials, and a deployed stack's outputs."""

from collections.abc import Iterator
from contextlib import contextmanager

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from pandfog.errors import FogError

BUCKET_OUTPUT, INBOX_OUTPUT = "Bucket", "InboxBucket"
QUEUE_OUTPUT, DEFINITION_OUTPUT, LOGS_OUTPUT = "JobQueue", "JobDefinition", "LogGroup"


@contextmanager
def aws_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise FogError(
            f"{doing} failed: {error}", "Check your AWS credentials, and --region."
        ) from error


def stack_outputs(session: boto3.Session, stack: str, *wanted: str) -> list[str]:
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
