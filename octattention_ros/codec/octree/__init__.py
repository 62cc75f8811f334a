"""Normative: the octree geometry mode, which codes any cloud as occupied cubic cells."""
