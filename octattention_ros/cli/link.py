"""The subcommands for Zenoh links: `certificates` and `router`."""

import argparse
import signal
from pathlib import Path
from typing import Any

from octattention_ros.cli.options import add_command


def add_commands(commands: Any) -> None:
    help_text = "create the TLS credentials of robots, desks and routers"
    parser = add_command(commands, run_certificates, name="certificates", summary=help_text)
    parser.add_argument("directory", type=Path, help="holds the authority; created if missing")
    parser.add_argument(
        "machines",
        nargs="+",
        metavar="NAME[=HOST,...]",
        help="a machine; one that listens needs the host names or addresses that others connect to",
    )
    parser.add_argument("--days", type=int, default=3650, help="validity (default: %(default)s)")

    help_text = "relay between robots and desks that cannot accept connections"
    parser = add_command(commands, run_router, name="router", summary=help_text)
    parser.add_argument("listen", metavar="ADDRESS[:PORT]", help="such as 0.0.0.0:7447")
    parser.add_argument("--certificates", default="none", help="this machine's directory")
    parser.add_argument(
        "--unencrypted", action="store_true", help="run without encryption and authentication"
    )


def run_certificates(args: argparse.Namespace) -> None:
    from octattention_ros.transport.certificates import create_certificates

    machines: list[tuple[str, str, str]] = [machine.partition("=") for machine in args.machines]
    hosts_by_name = {name: hosts.split(",") if hosts else [] for name, _, hosts in machines}
    for directory in create_certificates(args.directory, hosts_by_name, args.days):
        print(f"copy {directory} to {directory.name}")


def run_router(args: argparse.Namespace) -> None:
    from octattention_ros.transport.zenoh_link import ZenohLink
    from octattention_ros.transport.zenoh_settings import ZenohSettings

    settings = ZenohSettings(
        zenoh_listen=args.listen,
        zenoh_certificates=args.certificates,
        zenoh_unencrypted=args.unencrypted,
    )
    with ZenohLink(settings, "router"):
        print(f"listening on {', '.join(settings.zenoh_listen)} (UDP)", flush=True)
        signal.pause()
