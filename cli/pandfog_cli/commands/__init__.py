"""The commands, grouped by who uses them. Each imports what it needs inside its body."""
