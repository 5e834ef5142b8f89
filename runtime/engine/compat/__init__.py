"""Patches of Megatron-Core and torch. Each gives its reason, and has a test that fails once it is not needed."""
