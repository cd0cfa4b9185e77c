"""Accounts, tokens, permissions and the audit log."""
