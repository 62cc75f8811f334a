"""The point sequence: the partition for surveys, whose points are sparse but in scan order."""
