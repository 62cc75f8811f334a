"""The input of the sensor estimators at a `max_error` of 0."""

from dataclasses import replace

from octattention_ros.codec.encoder.preprocessing import SourceSweep

_PREDICTION_ERROR = 0.008  # metres


class LosslessSweep(SourceSweep):
    """A sweep whose sensor partitions only predict its points; their last bits are coded too.

    An estimator may treat it as any sweep with that error bound. It may instead quantise with the
    sensor's own steps, and need not check the bound.
    """

    __slots__ = ()

    @classmethod
    def from_sweep(cls, sweep: SourceSweep) -> "LosslessSweep":
        settings = replace(sweep.settings, max_error=_PREDICTION_ERROR, sharp_within=0.0)
        return cls(*sweep._replace(settings=settings))
