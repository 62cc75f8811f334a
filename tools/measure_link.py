"""Measures the nodes over a changing link, and baseline codecs that send unprotected messages.

    ./run exec unshare -rn python tools/measure_link.py --plot link.png

The nodes run over DDS, and over Zenoh with mutual TLS and the robot behind a NAT. Needs iproute2,
nftables and the extra `zenoh`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ament_index_python.packages import get_package_prefix
from link_network import OPERATOR_ADDRESS, EmulatedNetwork
from link_report import TRANSPORTS, format_report
from matplotlib.figure import Figure

from octattention_ros.cli.formatting import format_table
from octattention_ros.nodes.dds_profile import (
    MAX_DATAGRAM_BYTES,
    TRANSPORTS_VARIABLE,
    get_profile_variable,
)
from octattention_ros.transport.certificates import create_certificates

SYSTEMS = *TRANSPORTS, "Draco reliable", "Draco best effort", "Cloudini best effort"
_CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "config"
_FRESH_SECONDS = 1.0
_HEADROOM = 1.25  # of the link over `max_bitrate`


class Phase(NamedTuple):
    name: str
    seconds: float
    loss: str = "none"
    capacity: float = 1.0
    is_scaled: bool = False  # by --length
    changes_address: bool = False


PHASES = (
    Phase("clean", 10),
    Phase("quarter capacity", 10, capacity=0.25),
    Phase("full capacity", 8),
    Phase("outage", 10, "all"),
    Phase("after outage", 4),
    Phase("short outage", 1, "all"),
    Phase("after short outage", 4),
    Phase("5% loss", 60, "5%", is_scaled=True),
    Phase("20% loss", 30, "20%", is_scaled=True),
    Phase("bursts of ten", 30, "bursts", is_scaled=True),
    Phase("new address", 3, changes_address=True),
)


class Measurement(NamedTuple):
    phases: list[Phase]
    start_times: list[float]  # of each phase, then the end
    sweeps: list[dict[str, Any]]
    clear_times: list[float]  # when the decoder published an empty cloud
    sent_packets: np.ndarray  # (packets, 2): time and bytes


def select_phases(args: argparse.Namespace) -> list[Phase]:
    """Return the phases to run, with their final durations."""
    if not args.phases:
        return [
            phase._replace(seconds=phase.seconds * (args.length if phase.is_scaled else 1))
            for phase in PHASES
        ]
    phases_by_name = {phase.name: phase for phase in PHASES}
    items = (item.rpartition("=") for item in args.phases)
    return [phases_by_name[name]._replace(seconds=float(seconds)) for name, _, seconds in items]


def _create_zenoh_parameters(stack: Any) -> dict[str, list[str]]:
    """Return the parameter assignments of each side."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    robot, desk = create_certificates(directory, {"robot": [], "desk": [OPERATOR_ADDRESS]})
    return {
        "robot": [f"zenoh_connect:={OPERATOR_ADDRESS}:7447", f"zenoh_certificates:={robot}"],
        "operator": [f"zenoh_listen:={OPERATOR_ADDRESS}:7447", f"zenoh_certificates:={desk}"],
    }


def _start_link_ends(
    network: EmulatedNetwork, system: str, args: argparse.Namespace, stack: Any, arrival_log: Any
) -> None:
    zenoh_parameters = _create_zenoh_parameters(stack) if system == "Zenoh" else {}
    baseline_environment = {
        get_profile_variable(): str(_CONFIG_DIRECTORY / "link.xml"),
        TRANSPORTS_VARIABLE: f"UDPv4?max_msg_size={MAX_DATAGRAM_BYTES}",
    }

    def start_process(
        side: str, command: list, environment: dict[str, str], output: Any = None
    ) -> None:
        domain = {"robot": "1", "operator": "2"}[side] if system in TRANSPORTS else "42"
        discovery_environment = {
            "ROS_DOMAIN_ID": domain,
            "ROS_AUTOMATIC_DISCOVERY_RANGE": "SUBNET",
            "ROS_STATIC_PEERS": "",
        }
        process = subprocess.Popen(
            [*network.wrap_command(side), *map(str, command)],
            env=os.environ | discovery_environment | environment,
            stdout=output or sys.stderr,
        )
        stack.enter_context(process)
        stack.callback(process.kill)

    for side, role in (("robot", "encoder"), ("operator", "decoder")):
        end = [
            sys.executable,
            Path(__file__).with_name("link_end.py"),
            side,
            system,
            args.rate,
            args.bitrate,
        ]
        start_process(
            side,
            [*end, *filter(None, [args.clouds])],
            {} if system in TRANSPORTS else baseline_environment,
            arrival_log,
        )
        if system in TRANSPORTS:
            node = Path(
                get_package_prefix("octattention_ros"), "lib", "octattention_ros", f"{role}_node"
            )
            parameters = ["--params-file", _CONFIG_DIRECTORY / "teleop.yaml"]
            assignments = [f"max_bitrate:={args.bitrate}", *args.set]
            for assignment in assignments + zenoh_parameters.get(side, []):
                parameters += ["-p", assignment]
            start_process(side, [node, "--ros-args", *parameters], {})


def measure_system(system: str, args: argparse.Namespace) -> Measurement:
    with contextlib.ExitStack() as stack:
        network = EmulatedNetwork(stack, SYSTEMS.index(system), has_nat=system == "Zenoh")
        arrival_log = stack.enter_context(tempfile.NamedTemporaryFile("a"))
        network.set_impairments(_HEADROOM * args.bitrate, "none")
        _start_link_ends(network, system, args, stack, arrival_log)
        deadline = time.time() + 400  # a first start compiles
        while Path(arrival_log.name).read_text().count("error") < 20:
            if time.time() > deadline:
                sys.exit(f"fewer than 20 sweeps arrived within 400 s with {system}")
            time.sleep(0.2)
        phases, start_times = select_phases(args), []
        for phase in phases:
            network.set_impairments(phase.capacity * _HEADROOM * args.bitrate, phase.loss)
            if phase.changes_address:
                network.change_robot_address()
            start_times.append(time.time())
            time.sleep(phase.seconds)
        start_times.append(time.time())
        time.sleep(1)
        lines = [json.loads(line) for line in Path(arrival_log.name).read_text().splitlines()]
    clouds = {line["stamp"]: line for line in lines if line.get("points")}
    sweeps = [line | clouds.get(line["stamp"], {}) for line in lines if "error" in line]
    clear_times = [line["arrival_time"] for line in lines if line.get("points") == 0]
    return Measurement(phases, start_times, sweeps, clear_times, np.array(network.sent_packets))


def summarise_phases(
    system: str, measurement: Measurement, args: argparse.Namespace
) -> list[dict[str, Any]]:
    rows, (times, sizes) = [], measurement.sent_packets.T
    total = np.cumsum(8 * sizes)
    window_bits = total - np.append(0, total)[np.searchsorted(times, times - 1, "right")]
    for phase, start, stop in zip(
        measurement.phases, measurement.start_times, measurement.start_times[1:], strict=False
    ):
        # Exclude the last 0.4 s, whose sweeps are transmitted in the next phase.
        last_stamp = start + (stop - start - 0.4) * args.rate // 1 / args.rate
        phase_sweeps = [
            sweep for sweep in measurement.sweeps if start <= sweep["stamp"] < last_stamp
        ]
        latencies = [
            sweep["arrival_time"] - sweep["stamp"]
            for sweep in measurement.sweeps
            if start + 2 <= sweep["arrival_time"] < stop
        ]
        recovery_times = [
            sweep["arrival_time"] - start
            for sweep in measurement.sweeps
            if sweep["arrival_time"] - sweep["stamp"] < _FRESH_SECONDS
            # A sweep that left before the address changed does not show that the stream resumed.
            and sweep["stamp" if phase.changes_address else "arrival_time"] > start
        ]
        odom_flags = [sweep["is_in_odom"] for sweep in phase_sweeps if "is_in_odom" in sweep]
        phase_mask, count = (
            (start <= times) & (times < stop),
            round((last_stamp - start) * args.rate),
        )
        rows.append(
            {
                "system": system,
                "phase": phase.name,
                "whole %": 100 * sum(sweep["complete"] for sweep in phase_sweeps) / count,
                "within 0.5 m %": 100
                * sum(sweep["error"] <= 0.5 for sweep in phase_sweeps)
                / count,
                "median error m": float(np.median([sweep["error"] for sweep in phase_sweeps]))
                if phase_sweeps
                else None,
                "in odom %": 100 * float(np.mean(odom_flags)) if odom_flags else None,
                "median age s": float(np.median(latencies)) if latencies else None,
                "worst age s": max(latencies) if latencies else None,
                "first fresh s": min(recovery_times, default=None),
                "view cleared": sum(
                    start <= event_time < stop for event_time in measurement.clear_times
                ),
                "mean % of cap": float(
                    800 * sizes[phase_mask].sum() / (stop - start) / args.bitrate
                ),
                "peak % of cap": float(100 * window_bits[phase_mask].max(initial=0) / args.bitrate),
                "largest packet": int(sizes[phase_mask].max(initial=0)),
            }
        )
    return rows


def plot_measurements(measurements: dict[str, Measurement], path: Path) -> None:
    figure = Figure(figsize=(13, 1 + 1.7 * len(measurements)), layout="constrained")
    panels = figure.subplots(len(measurements), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (system, measurement) in zip(panels, measurements.items(), strict=True):
        stamps, arrival_times, errors = np.array(
            [
                [sweep["stamp"], sweep["arrival_time"], sweep["error"]]
                for sweep in measurement.sweeps
            ]
        ).T
        start, *_, end = np.subtract(measurement.start_times, measurement.start_times[0])
        dots = axes.scatter(
            arrival_times - measurement.start_times[0],
            arrival_times - stamps,
            6,
            errors.clip(max=9),
            cmap="turbo",
            vmin=0,
            vmax=0.6,
        )
        axes.set(xlim=(start, end), ylim=(0, 1.6), ylabel="age (s)")
        axes.text(0.005, 0.95, system, transform=axes.transAxes, va="top", weight="bold")
        for phase, event_time in zip(
            measurement.phases,
            np.subtract(measurement.start_times, measurement.start_times[0]),
            strict=False,
        ):
            axes.axvline(event_time, color="0.8", zorder=0)
            if axes is panels[0]:
                axes.text(event_time + 0.5, 1.65, phase.name, rotation=30, fontsize=9)
    panels[-1].set_xlabel("seconds; each dot is a sweep that reached the operator")
    figure.colorbar(dots, ax=panels, label="error bound (m)", aspect=40, pad=0.01, extend="max")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--clouds", type=Path, help="a directory of sweeps (default: simulated)")
    parser.add_argument("--rate", type=float, default=10.0, help="sweeps per second")
    parser.add_argument(
        "--bitrate", type=float, default=1e6, help="max_bitrate; the link's capacity is 25%% higher"
    )
    parser.add_argument("--length", type=float, default=1.0, help="scales the phases with loss")
    parser.add_argument(
        "--phases", nargs="+", metavar="NAME=SECONDS", help="runs only these, in this order"
    )
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="NAME:=VALUE", help="node parameters"
    )
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    measurements = {
        system: measure_system(system, args) for system in TRANSPORTS if system in args.systems
    }
    # The baselines send precomputed frames, so they can run concurrently.
    baselines = [system for system in args.systems if system not in TRANSPORTS]
    with ThreadPoolExecutor() as pool:
        measurements |= zip(
            baselines, pool.map(lambda system: measure_system(system, args), baselines), strict=True
        )
    rows = [
        row
        for system, measurement in measurements.items()
        for row in summarise_phases(system, measurement, args)
    ]
    print(json.dumps(rows) if args.json else format_table(rows))
    if not (args.json or args.phases):
        print(f"\n{format_report(rows)}")
    if args.plot:
        plot_measurements(measurements, args.plot)


if __name__ == "__main__":
    main()
