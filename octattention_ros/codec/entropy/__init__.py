"""Entropy coding tools that encoder and decoder share."""
