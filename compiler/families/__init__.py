"""Model families. Each module that defines a `FAMILY` is found by `registry`; the others are what those share."""
