"""An impaired link between two network namespaces. The caller must be in a third.

robot ── [gateway: NAT] ── this process: 50 ms of delay, then tc tbf ── operator: nftables loss
"""

import contextlib
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator

DELAY_SECONDS = 0.05
LOSS_RULES = {
    "none": "accept",
    "5%": "numgen random mod 100 < 5 drop",
    "20%": "numgen random mod 100 < 20 drop",
    "bursts": "numgen inc mod 199 < 10 drop",
    "all": "drop",
}
OPERATOR_ADDRESS = "10.77.0.2"
_ADDRESSES = {"robot": "10.77.0.1", "operator": OPERATOR_ADDRESS}
_SECOND_ROBOT_ADDRESS = "10.77.0.3"
_PRIVATE_PREFIX = "192.168.7"  # behind the NAT; the operator has no route to it
_NAT_RULES = """
table ip nat {
    chain source { type nat hook postrouting priority 100; oifname wire masquerade random; }
    chain inbound { type filter hook forward priority 0; iifname wire ct state new drop; }
}
"""
_QUEUE_OPTIONS = "burst 4000 limit 200000"  # bytes
_ALL_PROTOCOLS, _SOL_PACKET, _VNET_HEADER, _VNET_BYTES, _TIMESTAMP = 3, 263, 15, 10, 29


def _run_shell(script: str, namespace_pid: int = 0) -> None:
    prefix = ["nsenter", "--net", f"--target={namespace_pid}"] if namespace_pid else []
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def _load_rules(rules: str, namespace_pid: int) -> None:
    command = ["nsenter", "--net", f"--target={namespace_pid}", "nft", "-f", "-"]
    subprocess.run(command, input=rules, text=True, check=True)


@contextlib.contextmanager
def _create_namespace() -> Iterator[int]:
    """Yield the id of a process in new namespaces."""
    # With separate shared memory, or DDS would bypass the link.
    script = "mount -t tmpfs shm /dev/shm; ip link set lo up; echo; cat"
    command = ["unshare", "--net", "--mount", "sh", "-ec", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        yield process.pid


class EmulatedNetwork:
    def __init__(
        self, stack: contextlib.ExitStack, network_index: int, has_nat: bool = False
    ) -> None:
        if any(not name.startswith(("lo", *_ADDRESSES)) for _, name in socket.if_nameindex()):
            raise ValueError("run this in an empty network namespace, with `unshare -rn`")
        self._network_index = network_index  # makes device names unique
        self.sent_packets: list[tuple[float, int]] = []  # (time, bytes) from the robot
        # The namespaces at the two ends of the wire, and those in which the processes run.
        self._wire_pids = {side: stack.enter_context(_create_namespace()) for side in _ADDRESSES}
        self._namespace_pids = dict(self._wire_pids)
        for side in _ADDRESSES:
            self._connect_wire(side)
        if has_nat:
            self._namespace_pids["robot"] = stack.enter_context(_create_namespace())
            self._connect_gateway()
        self._sockets = [stack.enter_context(self._open_raw_socket(side)) for side in _ADDRESSES]
        self._is_open = True
        (thread := threading.Thread(target=self._relay_packets)).start()
        stack.callback(thread.join)
        stack.callback(setattr, self, "_is_open", False)

    def wrap_command(self, side: str) -> list[str]:
        """Return the command prefix that enters the namespaces of `side`."""
        return ["nsenter", "--net", "--mount", "--wd=.", f"--target={self._namespace_pids[side]}"]

    def set_impairments(self, bitrate: float, loss: str) -> None:
        device = f"operator{self._network_index}"
        _run_shell(f"tc qdisc replace dev {device} root tbf rate {bitrate:.0f} {_QUEUE_OPTIONS}")
        rule = f"meta protocol ip {LOSS_RULES[loss]}"  # not ARP, whose recovery is the kernel's
        for pid in self._wire_pids.values():
            chain = f"chain loss {{ type filter hook ingress device wire priority 0; {rule}\n}}"
            _load_rules(f"flush ruleset netdev\ntable netdev wire {{ {chain}\n}}", pid)

    def change_robot_address(self) -> None:
        """Replace the robot's public address, as a handover between two networks does."""
        _run_shell(
            f"ip address flush dev wire; ip address add {_SECOND_ROBOT_ADDRESS}/24 dev wire;"
            " ip route replace default dev wire",
            self._wire_pids["robot"],
        )

    def _connect_wire(self, side: str) -> None:
        device, pid = f"{side}{self._network_index}", self._wire_pids[side]
        _run_shell(f"ip link add {device} up type veth peer name wire netns {pid}")
        _run_shell(
            f"ip address add {_ADDRESSES[side]}/24 dev wire; ip link set wire up;"
            " ip route add default dev wire",
            pid,
        )

    def _connect_gateway(self) -> None:
        gateway_pid, robot_pid = self._wire_pids["robot"], self._namespace_pids["robot"]
        _run_shell(
            f"ip link add lan up type veth peer name lan netns {robot_pid};"
            f" ip address add {_PRIVATE_PREFIX}.1/24 dev lan;"
            " echo 1 > /proc/sys/net/ipv4/ip_forward",
            gateway_pid,
        )
        _load_rules(_NAT_RULES, gateway_pid)
        _run_shell(
            f"ip address add {_PRIVATE_PREFIX}.2/24 dev lan; ip link set lan up;"
            f" ip route add default via {_PRIVATE_PREFIX}.1",
            robot_pid,
        )

    def _open_raw_socket(self, side: str) -> socket.socket:
        raw_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        raw_socket.setsockopt(_SOL_PACKET, _VNET_HEADER, 1)  # preserves checksum offload flags
        raw_socket.setsockopt(socket.SOL_SOCKET, _TIMESTAMP, 1)
        raw_socket.bind((f"{side}{self._network_index}", _ALL_PROTOCOLS))
        return raw_socket

    def _relay_packets(self) -> None:
        """Forward packets after `DELAY_SECONDS`, since not every kernel has netem."""
        delayed_packets: deque[tuple[float, socket.socket, bytes]] = deque()
        while self._is_open:
            timeout = max(delayed_packets[0][0] - time.time(), 0) if delayed_packets else 0.1
            for raw_socket in select.select(self._sockets, [], [], timeout)[0]:
                data, [(_, _, stamp)], _, (_, _, direction, *_) = raw_socket.recvmsg(1 << 16, 64)
                seconds, microseconds = struct.unpack("ll", stamp)  # kernel timestamp
                arrival_time = seconds + microseconds / 1e6
                if direction != socket.PACKET_OUTGOING:
                    is_from_robot = raw_socket is self._sockets[0]
                    delayed_packets.append(
                        (arrival_time + DELAY_SECONDS, self._sockets[is_from_robot], data)
                    )
                    self.sent_packets += [(arrival_time, len(data) - _VNET_BYTES)] * is_from_robot
            while delayed_packets and delayed_packets[0][0] <= time.time():
                _, raw_socket, data = delayed_packets.popleft()
                with contextlib.suppress(OSError):  # the queue is full
                    raw_socket.send(data, socket.MSG_DONTWAIT)
