"""The launch description of either node."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    IncludeLaunchDescription,
    OpaqueFunction,
    RegisterEventHandler,
)
from launch.event_handlers import OnProcessExit, OnProcessStart
from launch.logging import get_logger
from launch.utilities import normalize_to_list_of_substitutions, perform_substitutions
from launch_ros.actions import Node
from launch_ros.utilities import make_namespace_absolute, prefix_namespace

from launch import Action, LaunchContext, LaunchDescription
from octattention_ros.nodes.launch_arguments import (
    choose_node_name,
    collect_parameters,
    list_launch_arguments,
)
from octattention_ros.nodes.recording import create_record_command, resolve_configuration
from octattention_ros.settings import Settings, format_unknown_setting

_PACKAGE = "octattention_ros"
_RECORDER_FLUSH_TIMEOUT_SECONDS = 30


@dataclass
class _LaunchState:
    """What the includes of one launch share."""

    full_node_names: set[str] = field(default_factory=set)
    passed_argument_names: set[str] = field(default_factory=set)
    encoders: list[Node] = field(default_factory=list)
    record_directories: set[Path] = field(default_factory=set)


class _DocumentedArgument(DeclareLaunchArgument):
    """Appears in --show-args, but does not set its default for the parent and later includes."""

    def execute(self, context: LaunchContext) -> None:
        pass


def _get_launch_state(context: LaunchContext) -> _LaunchState:
    if _PACKAGE not in context.get_locals_as_dict():
        context.extend_globals({_PACKAGE: _LaunchState()})
    return context.get_locals_as_dict()[_PACKAGE]


def _get_passed_arguments(context: LaunchContext) -> dict[str, str]:
    """Return the arguments of the include that is being executed. `ros2 launch` makes one too.

    `launch` merges them into one dictionary with the parent's and those of earlier includes, and
    has no API for the current include. It visits entities recursively, so that is on the stack.
    """
    for frame_info in inspect.stack(context=0):
        include = frame_info.frame.f_locals.get("entity")
        if isinstance(include, IncludeLaunchDescription):
            names = (
                perform_substitutions(context, normalize_to_list_of_substitutions(name))
                for name, _ in include.launch_arguments
            )
            return {name: context.launch_configurations[name] for name in names}
    return dict(context.launch_configurations)  # the description was added without an include


def _read_arguments(context: LaunchContext, known_names: set[str]) -> dict[str, str]:
    """Return the known, non-empty arguments of this include, and log those that are ignored."""
    state, logger = _get_launch_state(context), get_logger(_PACKAGE)
    values = _get_passed_arguments(context)
    state.passed_argument_names.update(values)
    for name in sorted(values.keys() - known_names - {"launch-prefix", "launch-prefix-filter"}):
        logger.warning(f"ignoring an argument: {format_unknown_setting(name, known_names)}")
    inherited_names = known_names.intersection(context.launch_configurations)
    if ignored_names := sorted(inherited_names - state.passed_argument_names):
        logger.info(f"not applied, since not passed to the include: {', '.join(ignored_names)}")
    return {name: text for name, text in values.items() if text and name in known_names}


def _create_recorder(context: LaunchContext, encoder: Node, path: str) -> list[Action]:
    state = _get_launch_state(context)
    directory = Path(path).expanduser().resolve()
    if directory.exists() or directory in state.record_directories:
        raise ValueError(f"record: {directory} exists already")
    state.record_directories.add(directory)
    environment = dict(context.environment)  # an enclosing group's scope ends before on_start

    def on_exit(event: Any, context: LaunchContext) -> None:
        if not context.is_shutdown:  # an exception is the only way to a nonzero exit status
            raise RuntimeError(
                f"recording to {directory} failed: "
                f"{event.process_name} exited with status {event.returncode}"
            )

    def on_start(*_: object) -> Action:
        # By now the later includes have been executed, so their encoders are known too.
        configurations = {
            node: resolve_configuration(node.process_details["cmd"]) for node in state.encoders
        }
        topics = [topic for entry in configurations.values() for topic in entry.input_topics]
        use_sim_time = configurations[encoder].use_sim_time
        return ExecuteProcess(
            cmd=create_record_command(directory, topics, use_sim_time),
            name="recorder",
            env=environment,
            output="screen",
            sigterm_timeout=str(_RECORDER_FLUSH_TIMEOUT_SECONDS),
            on_exit=on_exit,
        )

    return [
        RegisterEventHandler(OnProcessStart(target_action=encoder, on_start=on_start)),
        RegisterEventHandler(OnProcessExit(target_action=encoder, on_exit=on_exit)),
    ]


def _create_actions(context: LaunchContext, role: str, known_names: set[str]) -> list[Action]:
    state, values = _get_launch_state(context), _read_arguments(context, known_names)
    pushed_namespace = context.launch_configurations.get("ros_namespace")
    namespace = make_namespace_absolute(prefix_namespace(pushed_namespace, values.get("namespace")))
    namespace = (namespace or "").rstrip("/")
    name = values.get("name") or choose_node_name(role, namespace, state.full_node_names)
    state.full_node_names.add(full_name := f"{namespace}/{name}")
    node = Node(
        package=_PACKAGE,
        executable=f"{role}_node",
        name=name,
        namespace=namespace or "/",
        parameters=collect_parameters(role, values, full_name),
        output="screen",
    )
    if role == "encoder":
        state.encoders.append(node)
    return [
        *(_create_recorder(context, node, values["record"]) if "record" in values else []),
        node,
    ]


def create_launch_description(role: str, *settings_types: type[Settings]) -> LaunchDescription:
    """Each parameter is also a launch argument, which overrides the files where it is given."""
    arguments = list_launch_arguments(role, settings_types)
    declarations = (
        _DocumentedArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    )
    return LaunchDescription(
        [*declarations, OpaqueFunction(function=_create_actions, args=[role, set(arguments)])]
    )
