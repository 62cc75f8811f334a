"""The size and the training task of each network of `train`, from its options."""

from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from octattention_ros.cli.training_session import TrainingSession
from octattention_ros.models.architecture import SURFACE_NETWORK_NAME, NetworkSize
from octattention_ros.settings import require_value

if TYPE_CHECKING:
    from octattention_ros.training.augmentation import AugmentationConfig
    from octattention_ros.training.sources import TrainingDataset


def get_or_default(value: Any, default: Any) -> Any:
    return default if value is None else value


def select_network_size(args: Namespace, name: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """Return the validated size of network `name`: that of `arrays`, overridden by the options."""
    from octattention_ros.models import paper
    from octattention_ros.models.weights import (
        PAPER_MODEL_NAME,
        validate_network_size,
        validate_paper_size,
    )

    if name == PAPER_MODEL_NAME:
        if {args.width, args.depth, args.adaptation} != {None}:
            raise ValueError("--width, --depth and --adaptation do not apply to the paper's model")
        is_valid_window = 0 < get_or_default(args.window, 1) <= paper.WINDOW_SIZE
        require_value(is_valid_window, "window", f"from 1 to {paper.WINDOW_SIZE}", args.window)
        paper_size = (
            paper.PaperNetworkSize.from_weights(arrays) if arrays else paper.PaperNetworkSize()
        )
        embedding_width = get_or_default(args.embedding, paper_size.occupancy)
        if arrays:
            _require_no_shrinking("embedding", embedding_width, paper_size.occupancy, args)
        validate_paper_size(paper_size := paper_size._replace(occupancy=embedding_width))
        return paper_size
    if args.without or {args.embedding, args.window} != {None}:
        raise ValueError("--embedding, --window and --without apply only to --network paper")
    if "architecture" in arrays:
        return _select_hidden_widths(args, arrays)
    initial_size = NetworkSize.from_weights(arrays)
    size = NetworkSize(
        get_or_default(args.width, initial_size.width),
        get_or_default(args.depth, initial_size.depth),
    )
    validate_network_size(size)
    if args.initial_model:
        _require_no_shrinking("width", size.width, initial_size.width, args)
        _require_no_shrinking("depth", size.depth, initial_size.depth, args)
    return size


def _select_hidden_widths(args: Namespace, arrays: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    """Return the hidden layer widths of a format 2 network. A new layer repeats the last width."""
    from octattention_ros.models.dense_weights import (
        MAX_HIDDEN_LAYER_COUNT,
        get_hidden_widths,
        validate_hidden_widths,
    )

    if args.adaptation is not None:
        raise ValueError(
            "--adaptation applies only to format 1 models, such as --from fast_format1"
        )
    initial_widths = get_hidden_widths(arrays)
    depth = get_or_default(args.depth, len(initial_widths))
    require_value(
        0 < depth <= MAX_HIDDEN_LAYER_COUNT, "depth", f"from 1 to {MAX_HIDDEN_LAYER_COUNT}", depth
    )
    widths = tuple(
        get_or_default(args.width, initial_widths[min(index, len(initial_widths) - 1)])
        for index in range(depth)
    )
    validate_hidden_widths(widths)
    if args.initial_model:
        _require_no_shrinking("width", max(widths), max(initial_widths), args)
        _require_no_shrinking("depth", depth, len(initial_widths), args)
    return widths


def _require_no_shrinking(option: str, value: int, initial_value: int, args: Namespace) -> None:
    """Raise ValueError if the `value` of a size option is below that of the `--from` model."""
    valid_range = f"at least {initial_value}, since {args.initial_model} can only grow"
    require_value(value >= initial_value, option, valid_range, value)


def train_network(
    session: TrainingSession,
    args: Namespace,
    name: str,
    size: Any,
    initial_weights: Mapping[str, np.ndarray],
    dataset: "TrainingDataset",
    augmentation: "AugmentationConfig",
    time_fraction: float,
    parent_weights: Mapping[str, np.ndarray] | None,
) -> dict[str, np.ndarray]:
    """Train network `name` for `time_fraction` of `--minutes`, and return its integer weights.

    Without `--from`, it starts from `parent_weights`, or else at random.
    """
    from octattention_ros.training.octree_task import OctreeNetworkTask
    from octattention_ros.training.paper import PaperTask
    from octattention_ros.training.planes import PlaneTask
    from octattention_ros.training.tasks import ContextNetworkTask

    def initialise_model(model: Any) -> None:
        if args.initial_model:
            model.initialise_from_weights(initial_weights)
        elif parent_weights:
            model.initialise_from_weights(parent_weights)

    if name == "paper":
        window_size = args.window or int(
            initial_weights["window"][0] if initial_weights else PaperTask.window_size
        )
        paper_task = PaperTask(
            dataset,
            size,
            window_size,
            use_sibling_occupancy="siblings" not in args.without,
            use_attention="attention" not in args.without,
        )
        return session.train_network(paper_task, time_fraction, initialise_model).export_weights()
    if "architecture" in initial_weights:
        octree_task_type = partial(
            OctreeNetworkTask, map_fraction=args.maps, is_surface=name == SURFACE_NETWORK_NAME
        )
        task_type: Any = octree_task_type if name.startswith("cartesian") else PlaneTask
        dense_task = task_type(int(initial_weights["architecture"][0]), size, dataset, augmentation)
        return session.train_network(dense_task, time_fraction, initialise_model).export_weights()
    task = ContextNetworkTask(name, size, dataset, augmentation)
    model = session.train_network(task, time_fraction, initialise_model)
    return model.export_weights(
        get_or_default(args.adaptation, int(initial_weights["decision_rate"][0]))
    )
