"""A function with its real arm64 code, and the queues that feed it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from aws_cdk import Duration, FileSystem, RemovalPolicy, Size
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from pandfog.fog.policy import SitePolicy
from pandfog_functions.environment import Environment
from pandfog_infra import function_code
from pandfog_infra.cdk.nag import excuse, statement
from pandfog_infra.functions import DEAD_LETTER_RETENTION_S, Function

CONSUME = ("sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes")


class Handler(Construct):
    def __init__(
        self,
        scope: Construct,
        name: str,
        *,
        spec: Function,
        environment: Environment,
        sites: Mapping[str, SitePolicy],
    ) -> None:
        super().__init__(scope, name)
        self.spec = spec
        self.role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        self.log_group = log_group(self)
        self.allow(["logs:CreateLogStream", "logs:PutLogEvents"], [self.log_group.log_group_arn])
        with TemporaryDirectory() as folder:  # CDK copies it into the assembly at once
            function_code.build(spec, Path(folder), sites)
            # Bytecode differs from one build to the next, and would make every deployment replace the code.
            sources = FileSystem.fingerprint(folder, exclude=["*.pyc"])
            self.function = lambda_.Function(
                self,
                "Function",
                code=lambda_.Code.from_asset(folder, asset_hash=sources),
                handler=spec.handler,
                runtime=lambda_.Runtime.PYTHON_3_14,
                architecture=lambda_.Architecture.ARM_64,
                memory_size=spec.memory_mb,
                ephemeral_storage_size=Size.mebibytes(spec.disk_mb),
                timeout=Duration.seconds(spec.timeout_s),
                environment=environment.variables(),
                role=self.role,
                log_group=self.log_group,
            )
        excuse(
            self.function,
            "L1",
            f"Its wheels and bytecode are for Python {function_code.PYTHON}, which is tested.",
        )

    def allow(self, actions: Sequence[str], resources: Sequence[str], **more: Any) -> None:
        self.role.add_to_principal_policy(statement(self.role, actions, resources, **more))

    def consume(
        self, scope: Construct, queue: sqs.Queue, *, concurrency: int | None = None
    ) -> None:
        """The cap sits on the mapping, since a new account may have too little concurrency to reserve any."""
        lambda_.EventSourceMapping(
            scope,
            "Mapping",
            target=self.function,
            event_source_arn=queue.queue_arn,
            batch_size=self.spec.batch_size,
            max_concurrency=concurrency,
            report_batch_item_failures=True,
        )


def log_group(scope: Construct, name: str = "Logs") -> logs.LogGroup:
    return logs.LogGroup(
        scope, name, retention=logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY
    )


def dead_letters(scope: Construct, fleet: str, spec: Function) -> sqs.Queue:
    retention = Duration.seconds(DEAD_LETTER_RETENTION_S)
    return _queue(
        scope, "DeadLetters", queue_name=spec.dead_letter_queue(fleet), retention_period=retention
    )


def feed(scope: Construct, queue_name: str, spec: Function, dead: sqs.Queue) -> sqs.Queue:
    """A queue for a function to consume."""
    return _queue(
        scope,
        "Queue",
        queue_name=queue_name,
        visibility_timeout=Duration.seconds(spec.visibility_timeout_s),
        retention_period=Duration.seconds(spec.retention_s),
        dead_letter_queue=sqs.DeadLetterQueue(
            queue=dead, max_receive_count=spec.receives_before_dead
        ),
    )


def _queue(scope: Construct, name: str, **properties: Any) -> sqs.Queue:
    return sqs.Queue(
        scope, name, encryption=sqs.QueueEncryption.SQS_MANAGED, enforce_ssl=True, **properties
    )
