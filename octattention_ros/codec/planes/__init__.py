"""Format 2's entropy coding of planes: range images and attribute channels."""
