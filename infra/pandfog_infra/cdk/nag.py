"""Suppressions of rules in cdk-nag's AWS Solutions pack, each with its reason."""

from collections.abc import Sequence
from typing import Any

from aws_cdk import Acknowledgment, Stack, Validations
from aws_cdk import aws_iam as iam
from constructs import Construct


def suppress_rule(scope: Construct, rule: str, reason: str) -> None:
    """Acknowledge that `scope` departs from a cdk-nag rule, and say why."""
    Validations.of(scope).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))


def statement(
    scope: Construct,
    actions: Sequence[str],
    resources: Sequence[str],
    *,
    wildcard: str = "",
) -> iam.PolicyStatement:
    """Make an IAM statement that allows these actions.

    `wildcard` says why a resource has a `*`, and suppresses cdk-nag's finding about it.
    """
    for resource in resources if wildcard else ():
        suppress_rule(
            scope, f"IAM5[Resource::{_as_nag_prints(Stack.of(scope).resolve(resource))}]", wildcard
        )
    return iam.PolicyStatement(actions=list(actions), resources=list(resources))


def _as_nag_prints(value: Any) -> str:
    """Write a resolved CloudFormation value as cdk-nag does in the id of a finding."""
    match value:
        case {"Fn::Join": [separator, parts]}:
            return str(separator).join(map(_as_nag_prints, parts))
        case {"Fn::GetAtt": [name, attribute]}:
            return f"<{name}.{attribute}>"
        case {"Fn::ImportValue": name}:
            return _as_nag_prints(name)
        case {"Ref": name}:
            return f"<{name}>"
    return str(value)
