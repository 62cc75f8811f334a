"""Normative: the range-image geometry mode, which codes one range per ray of a spinning sensor."""
