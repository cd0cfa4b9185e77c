"""A function with its real arm64 code, and the queues that feed it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from aws_cdk import Duration, RemovalPolicy
from aws_cdk import aws_iam as iam
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_logs as logs
from aws_cdk import aws_sqs as sqs
from constructs import Construct

from pandfog_functions.environment import Environment
from pandfog_infra import function_code
from pandfog_infra.functions import Function

RECEIVES_BEFORE_DEAD = 3


class Handler(Construct):
    def __init__(self, scope: Construct, name: str, *, spec: Function, environment: Environment) -> None:
        super().__init__(scope, name)
        self._spec = spec
        self.role = iam.Role(self, "Role", assumed_by=iam.ServicePrincipal("lambda.amazonaws.com"))
        self.log_group = logs.LogGroup(
            self, "Logs", retention=logs.RetentionDays.ONE_MONTH, removal_policy=RemovalPolicy.DESTROY
        )
        self.allow(["logs:CreateLogStream", "logs:PutLogEvents"], [self.log_group.log_group_arn])
        with TemporaryDirectory() as folder:  # CDK copies it into the assembly at once
            self.function = lambda_.Function(
                self,
                "Function",
                code=lambda_.Code.from_asset(str(function_code.build(spec, Path(folder)))),
                handler=spec.handler,
                runtime=lambda_.Runtime.PYTHON_3_12,
                architecture=lambda_.Architecture.ARM_64,
                memory_size=spec.memory_mb,
                timeout=Duration.seconds(spec.timeout_s),
                environment=environment.variables(),
                role=self.role,
                log_group=self.log_group,
            )

    def allow(self, actions: list[str], resources: list[str]) -> None:
        self.role.add_to_principal_policy(iam.PolicyStatement(actions=actions, resources=resources))

    def consume(self, scope: Construct, queue: sqs.Queue, *, concurrency: int | None = None) -> None:
        """The cap sits on the mapping, since a new account may have too little concurrency to reserve any."""
        self.allow(["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"], [queue.queue_arn])
        lambda_.EventSourceMapping(
            scope,
            "Mapping",
            target=self.function,
            event_source_arn=queue.queue_arn,
            batch_size=self._spec.batch_size,
            max_concurrency=concurrency,
        ).node.add_dependency(self.role)


def dead_letters(scope: Construct, *, fifo: bool) -> sqs.Queue:
    return sqs.Queue(
        scope,
        "DeadLetters",
        fifo=fifo or None,
        encryption=sqs.QueueEncryption.SQS_MANAGED,
        enforce_ssl=True,
        retention_period=Duration.days(14),
    )


def feed(scope: Construct, queue_name: str, spec: Function, dead: sqs.Queue) -> sqs.Queue:
    """A queue for a function to consume."""
    return sqs.Queue(
        scope,
        "Queue",
        queue_name=queue_name,
        encryption=sqs.QueueEncryption.SQS_MANAGED,
        enforce_ssl=True,
        visibility_timeout=Duration.seconds(spec.visibility_timeout_s),
        retention_period=Duration.hours(1),
        dead_letter_queue=sqs.DeadLetterQueue(queue=dead, max_receive_count=RECEIVES_BEFORE_DEAD),
    )
