"""The whole system on one machine, with moto standing in for AWS. It imports no CDK."""
