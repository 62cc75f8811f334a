"""Rigid registration: estimates the transform that aligns a source cloud with a target cloud."""

from octattention_ros.registration.fitness import TRUSTED, Registration
from octattention_ros.registration.methods import LEARNED_METHODS, METHODS, Tracker, register
from octattention_ros.registration.surface import COARSE_POINT_COUNT, Surface, prepare

__all__ = [
    "COARSE_POINT_COUNT",
    "LEARNED_METHODS",
    "METHODS",
    "TRUSTED",
    "Registration",
    "Surface",
    "Tracker",
    "prepare",
    "register",
]
