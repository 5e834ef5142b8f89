"""Follows a shell script up to the command that starts verl. tree-sitter parses it, and nothing is run."""
