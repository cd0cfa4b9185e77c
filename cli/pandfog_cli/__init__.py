"""The `pandfog` command.

Each command imports its heavy modules in its body, so that `--help` is quick.
"""
