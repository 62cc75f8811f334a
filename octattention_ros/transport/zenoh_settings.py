"""The settings of a Zenoh link. Does not import `zenoh`, which is optional."""

import ipaddress
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from octattention_ros.settings import Settings, define_setting, parse_name_list, require_value

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "authority.pem", "certificate.pem", "key.pem"
# The common name of every machine's certificate. It is not a host name, so no public authority
# issues it.
MEMBER_COMMON_NAME = "octattention fleet member"
_DEFAULT_PORT = 7447
_ROBOT_ID_PATTERN = re.compile("[A-Za-z](_?[A-Za-z0-9])*")  # a token of a ROS name
_ADDRESS_PATTERN = re.compile(r"(?:quic/)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def parse_optional_list(name: str, value: object) -> tuple[str, ...]:
    """`parse_name_list`, for a parameter whose value may be `none`."""
    return () if value in (None, "none", "", (), [], ["none"]) else parse_name_list(name, value)


def validate_robot_id(robot_id: str) -> None:
    expected = "a letter and then letters, digits or single underscores"
    require_value(bool(_ROBOT_ID_PATTERN.fullmatch(robot_id)), "robot_id", expected, robot_id)


def _normalise_address(name: str, address: str) -> str:
    match = _ADDRESS_PATTERN.fullmatch(address)
    port = int(match[2] or _DEFAULT_PORT) if match else 0
    require_value(0 < port < 1 << 16, name, "HOST or HOST:PORT, with IPv6 in brackets", address)
    assert match
    return f"{match[1]}:{port}"


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class ZenohSettings(Settings):
    zenoh_connect: str | Iterable[str] = define_setting(
        "none", "the HOST:PORT of each desk or router to connect to over Zenoh"
    )
    zenoh_listen: str | Iterable[str] = define_setting(
        "none", "the ADDRESS:PORT at which to accept Zenoh connections, such as 0.0.0.0:7447"
    )
    zenoh_certificates: str | os.PathLike = define_setting(
        "none", "this machine's directory from `octattention certificates`"
    )
    zenoh_unencrypted: bool = define_setting(
        False, "true allows Zenoh beyond loopback with neither encryption nor authentication"
    )

    def __post_init__(self) -> None:
        self._validate_boolean("zenoh_unencrypted")
        directory = self.zenoh_certificates
        is_path = isinstance(directory, str | os.PathLike)
        require_value(is_path, "zenoh_certificates", "a directory or none", directory)
        if self.is_encrypted and self.zenoh_unencrypted:
            raise ValueError("zenoh_unencrypted must be false if zenoh_certificates is set")
        for name in ("zenoh_connect", "zenoh_listen"):
            items = parse_optional_list(name, getattr(self, name))
            self._set_field(name, tuple(_normalise_address(name, item) for item in items))
            for address in getattr(self, name):
                if not (self.is_encrypted or self.zenoh_unencrypted or _is_loopback(address)):
                    raise ValueError(
                        f"{name} {address} is not on loopback, so it requires zenoh_certificates,"
                        " or zenoh_unencrypted set to true"
                    )
        if self.is_encrypted and not self.uses_zenoh:  # the stream would cross DDS, unencrypted
            raise ValueError("zenoh_certificates requires zenoh_connect or zenoh_listen")

    @property
    def uses_zenoh(self) -> bool:
        return bool(self.zenoh_connect or self.zenoh_listen)

    @property
    def is_encrypted(self) -> bool:
        return self.zenoh_certificates not in ("none", "")
