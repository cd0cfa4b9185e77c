"""One clinic: its queue to the broker, what its boxes may do, and its alarms."""

from aws_cdk import CfnOutput, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_iot as iot
from constructs import Construct

from pandfog.fog import names
from pandfog.fog.messages import STALE_AFTER_S
from pandfog_functions.metrics import Metric
from pandfog_infra.cdk.alerts import Alerts
from pandfog_infra.cdk.broker import Broker
from pandfog_infra.cdk.compute import feed
from pandfog_infra.cdk.inbox import Inbox
from pandfog_infra.cdk.monitoring import counted, watch_queue
from pandfog_infra.cdk.nag import statement
from pandfog_infra.cdk.storage import Storage, listing, objects_under
from pandfog_infra.config import SiteConfig
from pandfog_infra.functions import BROKER

CREDENTIALS_S = 900
SILENT_PERIODS = 3
OWN_THING = "${credentials-iot:ThingName}"
"""AWS IoT fills this in, once it has seen that the certificate is that thing's. A box's queue has its thing's name."""


class Site(Construct):
    def __init__(
        self,
        scope: Construct,
        name: str,
        *,
        fleet: str,
        config: SiteConfig,
        storage: Storage,
        broker: Broker,
        alerts: Alerts,
        inbox: Inbox | None = None,
    ) -> None:
        super().__init__(scope, name)
        self.queue = feed(self, names.site_queue(fleet, config.name), BROKER, broker.dead_letters)
        broker.handler.consume(self, self.queue)
        self.role = iam.Role(
            self, "Role", assumed_by=iam.ServicePrincipal("credentials.iot.amazonaws.com")
        )
        for allowed in self._what_boxes_may_do(config, storage):
            self.role.add_to_principal_policy(allowed)
        self._admit_certificates(names.site_identity(fleet, config.name))
        watch_queue(self.queue, f"site_{config.name}", round(STALE_AFTER_S), alerts)
        if config.gateway:
            offers = counted(fleet, Metric.GATEWAY_OFFERS, site=config.name)
            alerts.alarm(
                self,
                f"site_{config.name}",
                "silent-gateway",
                offers,
                1,
                periods=SILENT_PERIODS,
                silence=True,
            )
        if inbox and config.inbox:
            policy = inbox.sender_policy(self, config.name)
            CfnOutput(
                self,
                "SenderPolicy",
                value=policy.managed_policy_arn,
                description=f"For {config.name}'s senders",
            )

    def _what_boxes_may_do(self, config: SiteConfig, storage: Storage) -> list[iam.PolicyStatement]:
        own_queue = Stack.of(self).format_arn(service="sqs", resource=OWN_THING)
        prefix = names.site_prefix(config.name)
        allowed = [
            statement(self.role, ["sqs:GetQueueUrl", "sqs:SendMessage"], [self.queue.queue_arn]),
            statement(
                self.role,
                ["sqs:GetQueueUrl", "sqs:ReceiveMessage", "sqs:DeleteMessage"],
                [own_queue],
            ),
            storage.reading_models(self.role),
            listing(storage.bucket, f"{prefix}*", names.CURRENT_MODEL_KEY),
        ]
        if config.cloud != "never":
            actions = ["s3:PutObject", "s3:GetObject", "s3:DeleteObject"]
            objects = objects_under(self, storage.bucket, prefix)
            allowed.append(
                statement(
                    self.role, actions, [objects], wildcard="The site's jobs have random names."
                )
            )
        return allowed

    def _admit_certificates(self, identity: str) -> None:
        iot.CfnRoleAlias(
            self,
            "Alias",
            role_alias=identity,
            role_arn=self.role.role_arn,
            credential_duration_seconds=CREDENTIALS_S,
        )
        alias_arn = Stack.of(self).format_arn(
            service="iot", resource="rolealias", resource_name=identity
        )
        allowed = iam.PolicyStatement(
            actions=["iot:AssumeRoleWithCertificate"], resources=[alias_arn]
        )
        iot.CfnPolicy(
            self,
            "Boxes",
            policy_name=identity,
            policy_document=iam.PolicyDocument(statements=[allowed]),
        )
