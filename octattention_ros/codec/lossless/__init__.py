"""Lossless coding of coordinates, given the points that a sensor model predicts."""
