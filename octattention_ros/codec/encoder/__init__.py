"""Non-normative: the decisions that only an encoder makes. Start at `pipeline`."""
