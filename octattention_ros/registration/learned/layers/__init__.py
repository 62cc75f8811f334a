"""Layers and tensor operations that the learned methods share.

A cloud is a (batch, n, 6) tensor of positions and normals. Lengths are in units of point spacing,
so the networks are independent of the scene's scale.
"""
