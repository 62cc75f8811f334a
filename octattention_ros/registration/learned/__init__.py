"""Learned registration methods. They require torch."""
