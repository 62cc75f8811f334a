"""Network architectures and weights files."""
