"""The entry point to all registration methods."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from octattention_ros.registration.fitness import Registration, evaluate_fitness
from octattention_ros.registration.icp import ICP_VARIANTS, align_coarse_to_fine
from octattention_ros.registration.poses import change_origins, validate_transform
from octattention_ros.registration.surface import Surface, prepare

LEARNED_METHODS = "deepvcp", "l3net", "dcp", "hybrid"
METHODS = (*ICP_VARIANTS, *LEARNED_METHODS)
_AlignFunction = Callable[[Surface, Surface, np.ndarray], np.ndarray | Registration]


def register(
    source: np.ndarray | Surface,
    target: np.ndarray | Surface,
    method: str = "hybrid",
    guess: ArrayLike | None = None,
    weights: str | Path | None = None,
) -> Registration:
    """Estimate the transform from `source` to `target` with one of METHODS.

    Each cloud is an array that the codec accepts, or the result of `prepare`. `guess` is the
    initial (4, 4) transform, by default the identity. `weights` is a weights file for a learned
    method.
    """
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if method in LEARNED_METHODS:
        return _run_registration(_load_network(method, weights).align, source, target, guess)
    if weights is not None:
        raise ValueError(f"{method} takes no weights; these do: {', '.join(LEARNED_METHODS)}")
    return _run_registration(
        functools.partial(align_coarse_to_fine, icp_variant=ICP_VARIANTS[method]),
        source,
        target,
        guess,
    )


class Tracker:
    """Runs `l3net` over a sequence of sweeps whose initial transforms drift, as odometry does."""

    def __init__(self, weights: str | Path | None = None) -> None:
        self._network, self._hidden_state = _load_network("l3net", weights), None

    def register(
        self,
        source: np.ndarray | Surface,
        target: np.ndarray | Surface,
        guess: ArrayLike | None = None,
    ) -> Registration:
        """Register the next sweep, `source`, to `target` from the initial transform `guess`."""
        return _run_registration(self._align, source, target, guess)

    def _align(self, source: Surface, target: Surface, initial_transform: np.ndarray) -> np.ndarray:
        transform, self._hidden_state = self._network.track_sweep(
            source, target, initial_transform, self._hidden_state
        )
        return transform


def _load_network(method: str, weights: str | Path | None) -> Any:
    """Load the network of `method`. torch is imported here because ICP does not need it."""
    try:
        from octattention_ros.registration.learned.networks import load_network
    except ModuleNotFoundError as error:
        message = f"{method} needs {error.name}: install that, or use icp"
        raise ModuleNotFoundError(message, name=error.name) from error
    return load_network(method, weights)


def _run_registration(
    align: _AlignFunction,
    source: np.ndarray | Surface,
    target: np.ndarray | Surface,
    guess: ArrayLike | None,
) -> Registration:
    """Run `align` on the centred surfaces, and convert its result to the clouds' frames."""
    initial_transform = validate_transform(guess)
    source, target = _prepare_surface(source, "source"), _prepare_surface(target, "target")
    result = align(source, target, change_origins(initial_transform, source.centre, target.centre))
    if not isinstance(result, Registration):
        result = evaluate_fitness(source, target, result)
    rigid_transform = validate_transform(result.transform)  # networks round to float32
    return Registration(
        change_origins(rigid_transform, -source.centre, -target.centre), result.fitness
    )


def _prepare_surface(cloud: np.ndarray | Surface, role: str) -> Surface:
    """Prepare `cloud` if necessary. `role` names it in error messages."""
    try:
        return cloud if isinstance(cloud, Surface) else prepare(cloud)
    except ValueError as error:
        raise ValueError(f"cannot register the {role}: {error}") from error
