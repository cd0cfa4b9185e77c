"""The cloud tier's shared storage."""

from collections.abc import Sequence

from aws_cdk import Duration, RemovalPolicy, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_iam as iam
from aws_cdk import aws_s3 as s3
from constructs import Construct

from pandfog.fog import names
from pandfog_infra.cdk.nag import statement, suppress_rule
from pandfog_infra.functions import TABLE_KEY

DAY = Duration.days(1)


class Storage(Construct):
    """The bucket for slabs in transit and published models, and the broker's table."""

    def __init__(self, scope: Construct, name: str) -> None:
        super().__init__(scope, name)
        self.bucket = private_bucket(
            self, [s3.LifecycleRule(id="slabs", prefix=names.SITES_PREFIX, expiration=DAY)]
        )
        suppress_rule(
            self.bucket, "S1", "It holds models and, for a day at most, pixels under random names."
        )
        self.table = dynamodb.Table(
            self,
            "Schedules",
            partition_key=dynamodb.Attribute(name=TABLE_KEY, type=dynamodb.AttributeType.STRING),
            billing_mode=dynamodb.BillingMode.PAY_PER_REQUEST,
            removal_policy=RemovalPolicy.DESTROY,
        )
        suppress_rule(
            self.table,
            "DDB3",
            "The agents' next heartbeats rebuild it; an old schedule is of no use.",
        )

    def reading_models(self, scope: Construct) -> iam.PolicyStatement:
        """Return a statement that allows reading published models."""
        models = [objects_under(scope, self.bucket, names.MODELS_PREFIX)]
        return statement(
            scope, ["s3:GetObject"], models, wildcard="Models are named by their hashes."
        )


def private_bucket(
    scope: Construct, rules: Sequence[s3.LifecycleRule], *, versioned: bool = False
) -> s3.Bucket:
    """Make an encrypted, private bucket.

    It outlives its stack, and so do the models or unanswered scans in it.
    """
    return s3.Bucket(
        scope,
        "Bucket",
        encryption=s3.BucketEncryption.S3_MANAGED,
        block_public_access=s3.BlockPublicAccess.BLOCK_ALL,
        enforce_ssl=True,
        minimum_tls_version=1.2,
        versioned=versioned,
        removal_policy=RemovalPolicy.RETAIN,
        lifecycle_rules=[
            *rules,
            s3.LifecycleRule(id="uploads", abort_incomplete_multipart_upload_after=DAY),
        ],
    )


def objects_under(scope: Construct, bucket: s3.IBucket, prefix: str) -> str:
    """Return the ARN of a bucket's objects under a prefix.

    For another stack, the bucket's ARN is exported now and not at synthesis, so that the cdk-nag
    suppression can name it.
    """
    home = Stack.of(bucket)
    arn = bucket.bucket_arn if home is Stack.of(scope) else home.export_value(bucket.bucket_arn)
    return f"{arn}/{prefix}*"


def listing(bucket: s3.IBucket, *prefixes: str) -> iam.PolicyStatement:
    """Return a statement that allows listing only these prefixes.

    CDK's own grants on a prefix allow listing the whole bucket.
    """
    return iam.PolicyStatement(
        actions=["s3:ListBucket"],
        resources=[bucket.bucket_arn],
        conditions={"StringLike": {"s3:prefix": list(prefixes)}},
    )
