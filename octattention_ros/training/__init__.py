"""Training of the entropy models and the registration networks. Requires torch."""
