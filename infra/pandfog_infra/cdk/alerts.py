"""Notifications from alarms and from the budget."""

from aws_cdk import Aws, RemovalPolicy
from aws_cdk import aws_budgets as budgets
from aws_cdk import aws_cloudwatch as cloudwatch
from aws_cdk import aws_cloudwatch_actions as actions
from aws_cdk import aws_iam as iam
from aws_cdk import aws_kms as kms
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sns_subscriptions as subscriptions
from constructs import Construct

from pandfog_infra.config import TierConfig


class Alerts(Construct):
    """An SNS topic, with a monthly budget and any alarms that publish to it."""

    def __init__(self, scope: Construct, name: str, *, config: TierConfig) -> None:
        super().__init__(scope, name)
        self._fleet = config.fleet
        self.alarm_names: list[str] = []
        # Neither CloudWatch nor Budgets can publish to a topic that uses SNS's default key.
        key = kms.Key(self, "Key", enable_key_rotation=True, removal_policy=RemovalPolicy.DESTROY)
        self.topic = sns.Topic(self, "Topic", master_key=key, enforce_ssl=True)
        for service in ("cloudwatch", "budgets"):
            sender = iam.ServicePrincipal(
                f"{service}.amazonaws.com",
                conditions={"StringEquals": {"aws:SourceAccount": Aws.ACCOUNT_ID}},
            )
            self.topic.add_to_resource_policy(
                iam.PolicyStatement(
                    principals=[sender], actions=["sns:Publish"], resources=[self.topic.topic_arn]
                )
            )
            key.add_to_resource_policy(
                iam.PolicyStatement(
                    principals=[sender],
                    actions=["kms:Decrypt", "kms:GenerateDataKey*"],
                    resources=["*"],
                )
            )
        if config.email:
            self.topic.add_subscription(subscriptions.EmailSubscription(config.email))
        self._budget(config.budget_usd).node.add_dependency(self.topic)

    def alarm(
        self,
        scope: Construct,
        subject: str,
        kind: str,
        metric: cloudwatch.IMetric,
        threshold: float,
        *,
        periods: int = 1,
        silence: bool = False,
    ) -> None:
        """Add an alarm that fires when the metric reaches the threshold.

        With `silence`, it fires when the metric stays below the threshold or is missing.
        """
        operators, missing = cloudwatch.ComparisonOperator, cloudwatch.TreatMissingData
        name = f"{self._fleet}_{subject}_{kind}"
        self.alarm_names.append(name)
        alarm = cloudwatch.Alarm(
            scope,
            kind,
            alarm_name=name,
            alarm_description=f"What to do is under '{kind}' in PANDFOG's docs/operating.md.",
            metric=metric,
            threshold=threshold,
            evaluation_periods=periods,
            comparison_operator=(
                operators.LESS_THAN_THRESHOLD
                if silence
                else operators.GREATER_THAN_OR_EQUAL_TO_THRESHOLD
            ),
            treat_missing_data=missing.BREACHING if silence else missing.NOT_BREACHING,
        )
        alarm.add_alarm_action(actions.SnsAction(self.topic))

    def _budget(self, usd: float) -> budgets.CfnBudget:
        """Notify when spending passes 80 % of the budget, or is forecast to pass all of it."""
        budget = budgets.CfnBudget
        return budget(
            self,
            "Budget",
            budget=budget.BudgetDataProperty(
                budget_type="COST",
                time_unit="MONTHLY",
                budget_limit=budget.SpendProperty(amount=usd, unit="USD"),
            ),
            notifications_with_subscribers=[
                budget.NotificationWithSubscribersProperty(
                    notification=budget.NotificationProperty(
                        notification_type=kind,
                        comparison_operator="GREATER_THAN",
                        threshold=percent,
                    ),
                    subscribers=[
                        budget.SubscriberProperty(
                            subscription_type="SNS", address=self.topic.topic_arn
                        )
                    ],
                )
                for kind, percent in (("ACTUAL", 80), ("FORECASTED", 100))
            ],
        )
