"""Where the stacks knowingly depart from cdk-nag's AWS Solutions pack, they say why."""

from collections.abc import Sequence
from typing import Any

from aws_cdk import Acknowledgment, Stack, Validations
from aws_cdk import aws_iam as iam
from constructs import Construct


def excuse(scope: Construct, rule: str, reason: str) -> None:
    Validations.of(scope).acknowledge(Acknowledgment(id=f"AwsSolutions-{rule}", reason=reason))


def statement(
    scope: Construct,
    actions: Sequence[str],
    resources: Sequence[str],
    *,
    wildcard: str = "",
    **more: Any,
) -> iam.PolicyStatement:
    """`wildcard` says why a resource has a `*`."""
    for resource in resources if wildcard else ():
        excuse(
            scope, f"IAM5[Resource::{_as_nag_prints(Stack.of(scope).resolve(resource))}]", wildcard
        )
    return iam.PolicyStatement(actions=list(actions), resources=list(resources), **more)


def _as_nag_prints(value: Any) -> str:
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
