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
from pandfog_infra.cdk.alerts import Alerts
from pandfog_infra.cdk.nag import statement, suppress_rule
from pandfog_infra.functions import DEAD_LETTER_RETENTION_S, Function

CONSUME = ("sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes")


class Handler(Construct):
    """A Lambda function with its own role, log group, dead-letter queue and alarms."""

    def __init__(
        self,
        scope: Construct,
        name: str,
        *,
        spec: Function,
        environment: Environment,
        sites: Mapping[str, SitePolicy],
        alerts: Alerts,
    ) -> None:
        super().__init__(scope, name)
        self.spec, self._alerts = spec, alerts
        self.dead_letters = _queue(
            scope,
            "DeadLetters",
            queue_name=spec.dead_letter_queue(environment.fleet),
            retention_period=Duration.seconds(DEAD_LETTER_RETENTION_S),
        )
        self.role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        self.log_group = log_group(self)
        self.allow(["logs:CreateLogStream", "logs:PutLogEvents"], [self.log_group.log_group_arn])
        with TemporaryDirectory() as folder:  # CDK copies it into the assembly at once
            function_code.build(spec, Path(folder), sites)
            # Bytecode differs between builds, and would make every deployment replace the code.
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
        suppress_rule(
            self.function,
            "L1",
            f"Its wheels and bytecode are for Python {function_code.PYTHON}, which is tested.",
        )
        alerts.alarm(self, spec.name, "errors", self.function.metric_errors(), 1)
        dead = self.dead_letters.metric_approximate_number_of_messages_visible()
        alerts.alarm(self, spec.name, "dead-letters", dead, 1)

    def allow(
        self, actions: Sequence[str], resources: Sequence[str], *, wildcard: str = ""
    ) -> None:
        """Add a statement to the function's role. `wildcard` says why a resource has a `*`."""
        self.role.add_to_principal_policy(
            statement(self.role, actions, resources, wildcard=wildcard)
        )

    def add_queue(
        self,
        scope: Construct,
        queue_name: str,
        *,
        alarm_subject: str,
        alarm_age_s: int,
        concurrency: int | None = None,
    ) -> sqs.Queue:
        """Make a queue that invokes the function, with an alarm on the age of its oldest message.

        The caller allows the function to consume it. The limit on concurrent calls is set on the
        event source mapping, because a new account may have too little concurrency to reserve any.
        """
        queue = _queue(
            scope,
            "Queue",
            queue_name=queue_name,
            visibility_timeout=Duration.seconds(self.spec.visibility_timeout_s),
            retention_period=Duration.seconds(self.spec.retention_s),
            dead_letter_queue=sqs.DeadLetterQueue(
                queue=self.dead_letters, max_receive_count=self.spec.receives_before_dead
            ),
        )
        lambda_.EventSourceMapping(
            scope,
            "Mapping",
            target=self.function,
            event_source_arn=queue.queue_arn,
            batch_size=self.spec.batch_size,
            max_concurrency=concurrency,
            report_batch_item_failures=True,
        )
        age = queue.metric_approximate_age_of_oldest_message()
        self._alerts.alarm(queue, alarm_subject, "old-messages", age, alarm_age_s)
        return queue


def log_group(scope: Construct, name: str = "Logs") -> logs.LogGroup:
    """Make a log group that keeps logs for a month and is deleted with its stack."""
    return logs.LogGroup(
        scope, name, retention=logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY
    )


def _queue(scope: Construct, name: str, **properties: Any) -> sqs.Queue:
    return sqs.Queue(
        scope, name, encryption=sqs.QueueEncryption.SQS_MANAGED, enforce_ssl=True, **properties
    )
