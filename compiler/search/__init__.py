"""Chooses what a spec leaves open: `auto`, token budgets, the ranking of `tune`, and remedies for memory."""
