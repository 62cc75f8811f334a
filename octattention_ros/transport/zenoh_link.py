"""Datagram channels over Zenoh: QUIC datagrams, with mutual TLS. Does not import ROS."""

import base64
import json
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from octattention_ros.transport.adapter import LinkProperties
from octattention_ros.transport.channel import ROBOT_CLOUD_CHANNEL, ChannelNames, DatagramChannel
from octattention_ros.transport.zenoh_settings import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    MEMBER_COMMON_NAME,
    ZenohSettings,
    validate_robot_id,
)

try:
    import zenoh
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "a Zenoh link requires the extra `zenoh`; run pip install eclipse-zenoh cryptography"
    ) from error

# Measured on the wire: 83 bytes from Ethernet to Zenoh, up to 2 more as packet numbers grow, and
# acknowledgements, keep-alives, MTU probes and handshakes. A packet fits QUIC's smallest datagram.
ZENOH_LINK_PROPERTIES = LinkProperties(
    mtu_bytes=1200, overhead_bytes=86, control_bytes_per_second=4000, buffers_in_outage=True
)
_KEY_PREFIX, _NO_ROBOT_ID = "octattention", "-"
# QUIC subjects datagrams to its loss-based congestion control, and queues what exceeds the window.
# At 5% loss and a round trip of 0.1 s, that allows about 0.6 Mbit/s. Its minimum window is twice
# `initial_mtu`, while packets are limited separately, to the 1,472 bytes that the peer announces.
# So this value leaves the rate to our delay-based control. From 12,000 on, no handshake starts.
_QUIC_OPTIONS = "initial_mtu=11000;segmentation_offload=false"
# QUIC puts datagrams that are queued together into one packet, which could then exceed the MTU of
# a mobile network. So two that would fit in one packet are sent this far apart.
_MAX_QUIC_PACKET_BYTES, _COALESCING_SECONDS = 1472, 0.001
# QUIC doubles its probe interval during an outage, so a new connection resumes sooner.
_LEASE_MILLISECONDS = _HANDSHAKE_TIMEOUT_MILLISECONDS = 2000
_RETRY_MILLISECONDS = 100
# By default Zenoh queues two datagrams, and drops the next if its thread does not run within 1 ms.
_SEND_QUEUE = {
    "batching": {"enabled": False},
    "size": {"data": 16},
    "congestion_control": {"drop": {"wait_before_drop": 200_000}},  # microseconds
}
# The connecting side also trusts every public authority, and Zenoh 1.10 cannot disable that. So
# only a peer whose certificate has the fleet's common name may send or receive anything.
_ACCESS_CONTROL = {
    "enabled": True,
    "default_permission": "deny",
    "rules": [
        {
            "id": "link",
            "permission": "allow",
            "flows": ["ingress", "egress"],
            "key_exprs": [f"{_KEY_PREFIX}/**"],
            "messages": [
                "put",
                "declare_subscriber",
                "liveliness_token",
                "liveliness_query",
                "declare_liveliness_subscriber",
            ],
        }
    ],
    "subjects": [{"id": "fleet", "cert_common_names": [MEMBER_COMMON_NAME]}],
    "policies": [{"rules": ["link"], "subjects": ["fleet"]}],
}
# Zenoh routes between regions, and not between the peers of one region.
_ROUTER_GATEWAY = {"south": [{"filters": [{"region_names": [role]}]} for role in ("robot", "desk")]}

Role = Literal["robot", "desk", "router"]


def _create_tls_config(directory: Path) -> dict[str, Any]:
    try:
        authority, certificate, key = (
            base64.b64encode((directory / name).read_bytes()).decode()
            for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)
        )
    except OSError as error:
        raise ValueError(
            f"zenoh_certificates: cannot read {error.filename}: {error.strerror}"
        ) from error
    return {
        "root_ca_certificate_base64": authority,
        "listen_certificate_base64": certificate,
        "listen_private_key_base64": key,
        "connect_certificate_base64": certificate,
        "connect_private_key_base64": key,
        "enable_mtls": True,
        "verify_name_on_connect": True,
        "close_link_on_expiration": True,
    }


def create_zenoh_config(settings: ZenohSettings, role: Role) -> dict[str, Any]:
    """Return a configuration that opens no socket other than those that `settings` name."""
    # With mixed reliability, declarations use a stream and best-effort samples use datagrams.
    # Reliable UDP is QUIC without encryption.
    protocol, metadata = ("quic", "") if settings.is_encrypted else ("udp", "rel=1;")
    connect_endpoints, listen_endpoints = (
        [f"{protocol}/{address}?{metadata}mixed_rel=1#{_QUIC_OPTIONS}" for address in addresses]
        for addresses in (settings.zenoh_connect, settings.zenoh_listen)
    )
    link: dict[str, Any] = {
        "protocols": [protocol],
        "tx": {"lease": _LEASE_MILLISECONDS, "queue": _SEND_QUEUE},
    }
    config: dict[str, Any] = {"gateway": _ROUTER_GATEWAY} if role == "router" else {}
    if settings.is_encrypted:
        config["access_control"] = _ACCESS_CONTROL
        link["tls"] = _create_tls_config(Path(settings.zenoh_certificates).expanduser())
    return config | {
        "mode": "peer",  # a client would block until its first connection
        "region_name": role,
        "open": {"return_conditions": {"connect_scouted": False, "declares": False}},
        "connect": {
            "endpoints": connect_endpoints,
            "timeout_ms": -1,
            "exit_on_failure": False,
            "retry": {"period_init_ms": _RETRY_MILLISECONDS, "period_max_ms": _RETRY_MILLISECONDS},
        },
        "listen": {"endpoints": listen_endpoints},
        "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
        "transport": {
            "unicast": {"open_timeout": _HANDSHAKE_TIMEOUT_MILLISECONDS},
            "link": link,
            "shared_memory": {"enabled": False},
        },
    }


class ZenohLink(AbstractContextManager):
    """A Zenoh session. It connects in the background, and again after each outage."""

    properties = ZENOH_LINK_PROPERTIES

    def __init__(self, settings: ZenohSettings, role: Role) -> None:
        config = zenoh.Config.from_json5(json.dumps(create_zenoh_config(settings, role)))
        zenoh.try_init_log_from_env()
        self._send_lock, self._last_send_time, self._last_size = threading.Lock(), 0.0, 0
        try:
            self.session = zenoh.open(config)
        except zenoh.ZError as error:
            raise ValueError(f"cannot open the Zenoh link: {error}") from error

    def open_channel(self, robot_id: str, topic: str, names: ChannelNames) -> "ZenohChannel":
        """Open a channel of the cloud `topic` of a robot, whose `robot_id` may be empty.

        The receive callback runs on another thread.
        """
        if robot_id:  # a wildcard or a slash would mix the streams of several robots
            validate_robot_id(robot_id)
        key = f"{_KEY_PREFIX}/{robot_id or _NO_ROBOT_ID}/{topic.strip('/')}"
        return ZenohChannel(self, key, names)

    def list_topics(self) -> list[tuple[str, str]]:
        """Return the (robot_id, topic) of each cloud topic that a connected robot offers."""
        pattern = f"{_KEY_PREFIX}/*/**/{ROBOT_CLOUD_CHANNEL.incoming}/*"
        replies = self.session.liveliness().get(pattern, timeout=1.0)
        keys = [str(reply.ok.key_expr).split("/") for reply in replies if reply.ok]
        return sorted(
            {(key[1].replace(_NO_ROBOT_ID, ""), "/" + "/".join(key[2:-2])) for key in keys}
        )

    def publish(self, publisher: zenoh.Publisher, data: bytes) -> None:
        with self._send_lock:
            if self._last_size + len(data) <= _MAX_QUIC_PACKET_BYTES:
                time.sleep(max(self._last_send_time + _COALESCING_SECONDS - time.monotonic(), 0))
            publisher.put(data)
            self._last_send_time, self._last_size = time.monotonic(), len(data)

    def count_connections(self) -> int:
        return len(self.session.info.transports())

    def close(self) -> None:
        self.session.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class ZenohChannel(DatagramChannel):
    """Each end holds a liveliness token below its incoming key, so the other can count it."""

    def __init__(self, link: ZenohLink, key: str, names: ChannelNames) -> None:
        session, self._link = link.session, link
        self.outgoing_key, self.incoming_key = f"{key}/{names.outgoing}", f"{key}/{names.incoming}"
        self._receiver_keys: set[str] = set()
        self._lock = threading.Lock()  # orders sending and closing
        self._publisher: Any = session.declare_publisher(
            self.outgoing_key,
            reliability=zenoh.Reliability.BEST_EFFORT,
            congestion_control=zenoh.CongestionControl.DROP,
            express=True,
        )
        super().__init__(self._publish, properties=ZENOH_LINK_PROPERTIES)
        liveliness = session.liveliness()
        self._declarations: list[Any] = [
            self._publisher,
            session.declare_subscriber(self.incoming_key, self._on_sample),
            liveliness.declare_subscriber(f"{self.outgoing_key}/*", self._on_token, history=True),
            liveliness.declare_token(f"{self.incoming_key}/{session.zid()}"),
        ]

    def count_receivers(self) -> int:
        return len(self._receiver_keys)

    def count_copies(self) -> int:
        return min(self.count_receivers(), self._link.count_connections())

    def close(self) -> None:
        super().close()
        with self._lock:
            self._publisher = None
        while self._declarations:
            self._declarations.pop().undeclare()

    def _publish(self, data: bytes) -> None:
        with self._lock:
            if self._publisher:
                self._link.publish(self._publisher, data)

    def _on_sample(self, sample: zenoh.Sample) -> None:
        self.deliver(sample.payload.to_bytes())

    def _on_token(self, sample: zenoh.Sample) -> None:
        if sample.kind == zenoh.SampleKind.PUT:
            self._receiver_keys.add(str(sample.key_expr))
        else:
            self._receiver_keys.discard(str(sample.key_expr))
