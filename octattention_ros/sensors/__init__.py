"""Estimators of sensor models. Only the encoder runs them."""
