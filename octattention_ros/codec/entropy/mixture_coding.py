"""Codes one integer in each lane with a `Mixture`, in traced code.

The first round selects one of 64 buckets: the value 0, a value close to `centre`, or an octave of
distances from it. Later rounds split a wider bucket into at most 256 parts, under the same mixture.
Only the two ends of a part's interval are computed, so a decoder finds the part by bisection.
"""

from collections.abc import Callable
from typing import NamedTuple

from octattention_ros.codec.entropy import rans
from octattention_ros.codec.entropy.rans import TOTAL_FREQUENCY, RansCoder
from octattention_ros.lanes import LaneOperations, Lanes
from octattention_ros.models.plane_network import Mixture, compute_tail_divisor

MAX_ROUND_COUNT = 4
_BUCKET_BITS, _REFINEMENT_BITS = 6, 8
_BUCKET_COUNT = 1 << _BUCKET_BITS
_MAX_EXACT_DISTANCE = 12
_TOTAL_MASS = float(TOTAL_FREQUENCY - _BUCKET_COUNT)  # each bucket has one more unit of frequency
_UNIFORM_MASS = 2.0**-7  # spread over a bucket, in which float32 may resolve no mass


class _Boundary(NamedTuple):
    """The lower end of a part."""

    value: Lanes  # the part's first value
    mass: Lanes  # of the mixture below `value`, out of _TOTAL_MASS
    frequency: Lanes  # cumulative, out of TOTAL_FREQUENCY


class MixtureCoder:
    """Codes values from 0 to `max_value`. `locate` maps a value to the lower edge of its bin."""

    def __init__(
        self,
        ops: LaneOperations,
        coder: RansCoder,
        mixture: Mixture,
        max_value: Lanes,
        locate: Callable[[Lanes], Lanes],
    ) -> None:
        self._ops, self._coder, self._mixture, self._locate = ops, coder, mixture, locate
        self._value_limit = ops.broadcast(max_value + 1)

    def _compute_mass(self, values: Lanes) -> Lanes:
        """Return the mass below `values`. The tails belong to 1 and to `max_value`."""
        ops, (zero_probability, *components) = self._ops, self._mixture
        edges, zero_mass = self._locate(values), zero_probability * _TOTAL_MASS
        mass = zero_mass
        for weight, mean, inverse_scale in zip(*components, strict=True):
            distance = (edges - mean) * inverse_scale
            tail = weight * (_TOTAL_MASS / 2) / compute_tail_divisor(ops, distance)
            mass = mass + ops.where(distance < 0.0, tail, weight * _TOTAL_MASS - tail)
        mass = ops.where(values <= 1, ops.where(values == 1, zero_mass, 0.0), mass)
        return ops.where(values < self._value_limit, ops.minimum(mass, _TOTAL_MASS), _TOTAL_MASS)

    def _code_round(
        self,
        targets: Lanes | None,
        is_present: Lanes,
        bit_count: Lanes | int,
        get_value: Callable[[Lanes], Lanes],
        get_frequency: Callable[[Lanes, Lanes, Lanes], Lanes],
        whole_range: list[Lanes],
    ) -> list[Lanes]:
        """Code a part index of `bit_count` bits. Return the part's two boundaries, flattened."""
        ops, coder = self._ops, self._coder

        def get_boundary(indices: Lanes) -> _Boundary:
            mass = self._compute_mass(values := get_value(indices))
            return _Boundary(values, mass, get_frequency(indices, values, mass))

        def get_probe(step: Lanes, indices: Lanes) -> Lanes:
            return indices + (1 << (bit_count - 1 - step))

        def bisect_values(step: Lanes, indices: Lanes) -> list[Lanes]:
            probe = get_probe(step, indices)
            return [ops.where(get_value(probe) <= targets, probe, indices)]

        def bisect_frequencies(step: Lanes, indices: Lanes, *bounds: Lanes) -> list[Lanes]:
            boundary = get_boundary(probe := get_probe(step, indices))
            is_below = boundary.frequency <= rans.peek_slots(coder)
            if_below, if_above = (probe, *boundary, *bounds[3:]), (indices, *bounds[:3], *boundary)
            return [ops.where(is_below, *pair) for pair in zip(if_below, if_above, strict=True)]

        zeros = ops.broadcast(0)
        if targets is None:
            _, *bounds = ops.run_loop(bit_count, [zeros, *whole_range], bisect_frequencies)
        else:
            (indices,) = ops.run_loop(bit_count, [zeros], bisect_values)
            bounds = [*get_boundary(indices), *get_boundary(indices + 1)]
        starts = ops.where(is_present, bounds[2], 0)
        ends = ops.where(is_present, bounds[5], TOTAL_FREQUENCY)
        if targets is None:
            rans.advance_decoder(ops, coder, starts, ends)
        else:
            rans.record_intervals(coder, starts, ends)
        return [bounds[0], bounds[1], zeros, bounds[3], bounds[4], zeros + TOTAL_FREQUENCY]

    def code(self, targets: Lanes | None, is_present: Lanes, centres: Lanes) -> Lanes:
        """Encode `targets`, or decode if that is None. Return the values of the present lanes."""
        ops, zeros = self._ops, self._ops.broadcast(0)

        def get_bucket_start(indices: Lanes) -> Lanes:
            rank = abs(offsets := indices - _BUCKET_COUNT // 2)
            octave = 1 << ops.maximum(rank - (_MAX_EXACT_DISTANCE - 3), 0)
            distances = ops.where(rank <= _MAX_EXACT_DISTANCE, rank, octave)
            starts = centres + ops.where(offsets < 0, -distances, distances)
            return ops.clamp(starts, ops.minimum(indices, 1), self._value_limit)

        def count_bits(bounds: list[Lanes] | tuple[Lanes, ...]) -> tuple[Lanes, Lanes, Lanes]:
            """Return each bucket's width, the bits of an offset in it, and the most in any lane."""
            widths = ops.where(is_present, ops.maximum(bounds[3] - bounds[0], 1), 1)
            bit_counts = ops.compute_bit_length(widths - 1)
            return widths, bit_counts, ops.get_lane(ops.reduce_lanes(bit_counts, ops.maximum), 0)

        def refine_buckets(_: Lanes, *bounds: Lanes) -> list[Lanes]:
            (start, start_mass, _, end, end_mass, _) = bounds
            widths, bit_counts, max_bit_count = count_bits(bounds)
            shifts = ops.maximum(bit_counts - _REFINEMENT_BITS, 0)
            part_counts = (widths - 1 >> shifts) + 1
            density = ops.reciprocal(ops.to_float(widths)) * _UNIFORM_MASS
            spare_frequency = ops.to_float(TOTAL_FREQUENCY - part_counts)
            scale = spare_frequency / (ops.maximum(end_mass - start_mass, 0.0) + _UNIFORM_MASS)

            def get_frequency(indices: Lanes, values: Lanes, mass: Lanes) -> Lanes:
                scaled = (mass - start_mass + ops.to_float(values - start) * density) * scale
                frequency = ops.to_int(ops.clamp(scaled, 0.0, spare_frequency)) + indices
                return ops.where(indices < part_counts, frequency, TOTAL_FREQUENCY)

            return self._code_round(
                targets,
                is_present,
                ops.minimum(max_bit_count, _REFINEMENT_BITS),
                lambda indices: ops.minimum(start + (indices << shifts), end),
                get_frequency,
                list(bounds),
            )

        whole_range = [zeros, ops.broadcast(0.0), zeros, self._value_limit]
        whole_range += [ops.broadcast(_TOTAL_MASS), zeros + TOTAL_FREQUENCY]
        bounds = self._code_round(
            targets,
            is_present,
            _BUCKET_BITS,
            get_bucket_start,
            lambda indices, _, mass: ops.to_int(mass) + indices,
            whole_range,
        )
        round_count = count_bits(bounds)[2] + (_REFINEMENT_BITS - 1) >> 3
        bounds = ops.run_loop(round_count, bounds, refine_buckets)
        return ops.minimum(bounds[0], self._value_limit - 1)  # a corrupt stream stays in range
