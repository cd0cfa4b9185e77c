"""CDK constructs, one for each concern."""
