"""The inbox: the one place where a scan reaches the cloud with its identity. It has a bucket and a role of its own."""

from typing import cast

from aws_cdk import Aws, CfnOutput, Duration, Stack
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct

from pandfog.fog import names
from pandfog_functions.environment import InboxEnvironment
from pandfog_infra.account import INBOX_OUTPUT
from pandfog_infra.cdk.alerts import Alerts
from pandfog_infra.cdk.compute import CONSUME, Handler, dead_letters, feed
from pandfog_infra.cdk.monitoring import watch_function, watch_queue
from pandfog_infra.cdk.nag import excuse, statement
from pandfog_infra.cdk.storage import DAY, Storage, listing, objects_under, private_bucket
from pandfog_infra.config import TierConfig
from pandfog_infra.functions import HOUR_S, INBOX

MARKS_DAYS = 30
NAMED_BY_SENDERS = "Senders choose their files' names."


class Inbox(Construct):
    def __init__(
        self, scope: Construct, name: str, *, config: TierConfig, storage: Storage, alerts: Alerts
    ) -> None:
        super().__init__(scope, name)
        # Inputs have no expiry: one that is unanswered must stay.
        expiries = [
            s3.LifecycleRule(
                prefix=prefix, expiration=Duration.days(days), noncurrent_version_expiration=DAY
            )
            for prefix, days in (
                (names.RESULTS_PREFIX, config.results_days),
                (names.TRIES_PREFIX, MARKS_DAYS),
            )
        ]
        self.bucket = bucket = private_bucket(self, expiries, versioned=True)
        Stack.of(self).export_value(
            bucket.bucket_arn
        )  # always, as an export can't go while a group's stack has it
        excuse(
            bucket,
            "S1",
            "Access logs would keep file names, which may name patients, after the files are gone.",
        )
        self.dead_letters = dead_letters(self, config.fleet, INBOX)
        self.queue = feed(self, names.inbox_queue(config.fleet), INBOX, self.dead_letters)
        self._notify()
        environment = InboxEnvironment(
            fleet=config.fleet, bucket=storage.bucket.bucket_name, inbox_bucket=bucket.bucket_name
        )
        sites = {site.name: site.policy() for site in config.sites if site.inbox}
        self.handler = handler = Handler(
            self, "Handler", spec=INBOX, environment=environment, sites=sites
        )
        handler.allow(CONSUME, [self.queue.queue_arn])
        handler.consume(self, self.queue, concurrency=config.inbox_concurrency)
        for actions, prefix in (
            (["s3:GetObjectVersion", "s3:DeleteObjectVersion"], names.INBOX_PREFIX),
            (["s3:PutObject"], names.RESULTS_PREFIX),
        ):
            handler.allow(
                actions, [bucket.arn_for_objects(f"{prefix}*")], wildcard=NAMED_BY_SENDERS
            )
        marks = [objects_under(self, bucket, names.TRIES_PREFIX)]
        handler.allow(
            ["s3:PutObject", "s3:DeleteObjectVersion"], marks, wildcard="Marks have random names."
        )
        # With these, S3 says that a file is gone where it would say "forbidden".
        handler.allow(["s3:ListBucket", "s3:ListBucketVersions"], [bucket.bucket_arn])
        handler.role.add_to_principal_policy(storage.reading_models(handler.role))
        handler.role.add_to_principal_policy(listing(storage.bucket, names.CURRENT_MODEL_KEY))
        watch_function(handler, self.dead_letters, alerts)
        watch_queue(self.queue, INBOX.name, 2 * HOUR_S, alerts)
        CfnOutput(self, "BucketName", key=INBOX_OUTPUT, value=bucket.bucket_name)

    def sender_policy(self, scope: Construct, site: str) -> iam.ManagedPolicy:
        """For whoever drops this site's files: it may write them and read the results, and no more."""
        inbox, results = names.inbox_prefix(site), names.results_prefix(site)
        policy = iam.ManagedPolicy(
            scope, "Sender", description=f"Sends scans to the PANDFOG inbox of {site}"
        )
        for action, prefix in (("s3:PutObject", inbox), ("s3:GetObject", results)):
            objects = [objects_under(scope, self.bucket, prefix)]
            policy.add_statements(statement(policy, [action], objects, wildcard=NAMED_BY_SENDERS))
        policy.add_statements(listing(self.bucket, f"{results}*"))
        return policy

    def _notify(self) -> None:
        """Set on the bucket itself, where CDK would deploy a function to do it.

        So the queue's policy comes first, and can't name the bucket. The handler checks the bucket instead.
        """
        sender = iam.ServicePrincipal(
            "s3.amazonaws.com", conditions={"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}}
        )
        added = self.queue.add_to_resource_policy(
            iam.PolicyStatement(
                principals=[sender], actions=["sqs:SendMessage"], resources=[self.queue.queue_arn]
            )
        )
        raw = cast("s3.CfnBucket", self.bucket.node.default_child)
        rule = {"Filter": {"S3Key": {"Rules": [{"Name": "prefix", "Value": names.INBOX_PREFIX}]}}}
        raw.add_property_override(
            "NotificationConfiguration.QueueConfigurations",
            [{"Event": "s3:ObjectCreated:*", "Queue": self.queue.queue_arn, **rule}],
        )
        if added.policy_dependable:
            raw.node.add_dependency(added.policy_dependable)
