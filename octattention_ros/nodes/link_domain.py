"""A second node in a separate ROS domain, so that only the stream crosses the link."""

import contextlib
import threading

import rclpy
from rclpy.exceptions import InvalidHandle
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from octattention_ros.nodes.dds_profile import use_link_transports


class LinkDomain:
    def __init__(self, owner: Node, domain_id: int) -> None:
        self._context = rclpy.Context()
        rclpy.init(
            args=[],
            context=self._context,
            domain_id=domain_id,
            signal_handler_options=SignalHandlerOptions.NO,
        )
        # Minimise the endpoints, since discovery announces each one over the link.
        with use_link_transports():
            self.node = Node(
                f"{owner.get_name()}_link",
                context=self._context,
                namespace=owner.get_namespace(),
                enable_rosout=False,
                start_parameter_services=False,
                parameter_overrides=[
                    rclpy.Parameter("start_type_description_service", value=False)
                ],
            )
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_executor, name="link", daemon=True)
        self._thread.start()

    def _run_executor(self) -> None:
        executor = SingleThreadedExecutor(context=self._context)
        executor.add_node(self.node)
        while not self._stop_event.is_set():
            with contextlib.suppress(InvalidHandle):  # a topic was closed from the other thread
                executor.spin_once(timeout_sec=0.1)
        executor.shutdown()

    def close(self) -> None:
        self._stop_event.set()
        self._thread.join()
        self.node.destroy_node()
        self._context.shutdown()
