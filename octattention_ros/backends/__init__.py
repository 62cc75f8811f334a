"""Inference back ends for the entropy models. All compute the same integers."""
