"""The `pandfog` command. Each command imports what it needs in its body, so that `--help` is quick."""
