"""Benchmarks of the codec: distortion metrics, baseline codecs, timing and reports."""
