"""Finds the sensors of a merged cloud, which lists their points one sensor after another."""
