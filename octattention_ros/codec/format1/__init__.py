"""The entropy coders that only format 1 uses. What they decode never changes."""
