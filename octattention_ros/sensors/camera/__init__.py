"""Estimates the model of a depth camera or an elevation grid from a cloud."""
