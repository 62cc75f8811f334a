"""Inference with torch: the reference definition, used for training and CUDA."""
