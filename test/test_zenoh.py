"""The Zenoh link on loopback: authentication, routing and settings. Without ROS."""

import contextlib
import shutil
import time

import pytest
from link_support import find_free_address, wait_until
from support import create_sweep

from octattention_ros.codec.verification import verify_unordered_reconstruction
from octattention_ros.transport import certificates
from octattention_ros.transport.certificates import create_certificates
from octattention_ros.transport.channel import DESK_CLOUD_CHANNEL, ROBOT_CLOUD_CHANNEL
from octattention_ros.transport.streaming import CloudSender, RobotReceiver
from octattention_ros.transport.zenoh_link import ZenohLink, create_zenoh_config
from octattention_ros.transport.zenoh_settings import AUTHORITY_FILE, ZenohSettings

MACHINES = {"robot": [], "desk": ["127.0.0.1"], "elsewhere": ["desk.example.org"]}


@pytest.fixture
def keys(tmp_path):
    create_certificates(tmp_path / "keys", MACHINES)
    return tmp_path / "keys"


@pytest.fixture
def open_link():
    with contextlib.ExitStack() as stack:
        yield lambda role, **values: stack.enter_context(ZenohLink(ZenohSettings(**values), role))


def open_channel(link, names):
    channel, received = link.open_channel("rover", "/points", names), []
    channel.set_receive_callback(lambda delivery: received.append(delivery.message))
    return channel, received


def exchange_datagrams(channels_by_payload):
    for _ in range(10):
        for payload, channel in channels_by_payload.items():
            channel.send_datagram(payload)
        time.sleep(0.05)


def test_listener_exchanges_nothing_with_a_peer_without_a_valid_certificate(keys, open_link):
    address = find_free_address()
    foreign, *_ = create_certificates(keys.parent / "foreign", MACHINES)
    shutil.copy(keys / AUTHORITY_FILE, foreign)  # so that only the listener can refuse
    links = {
        b"desk": open_link("desk", zenoh_listen=address, zenoh_certificates=keys / "desk"),
        b"foreign": open_link("robot", zenoh_connect=address, zenoh_certificates=foreign),
        b"unencrypted": open_link("robot", zenoh_connect=address),
        b"robot": open_link("robot", zenoh_connect=address, zenoh_certificates=keys / "robot"),
    }
    ends = {
        name: open_channel(link, DESK_CLOUD_CHANNEL if name == b"desk" else ROBOT_CLOUD_CHANNEL)
        for name, link in links.items()
    }
    wait_until(ends[b"robot"][0].count_receivers)
    exchange_datagrams({name: channel for name, (channel, _) in ends.items()})
    assert {name: set(received) for name, (_, received) in ends.items()} == {
        b"desk": {b"robot"},
        b"robot": {b"desk"},
        b"foreign": set(),
        b"unencrypted": set(),
    }


def test_robot_exchanges_nothing_with_a_listener_that_is_not_its_desk(keys, open_link, monkeypatch):
    create_certificates(keys.parent / "foreign", MACHINES)
    shutil.copy(keys / AUTHORITY_FILE, keys.parent / "foreign" / "desk")
    # Like a public authority's certificate for the desk's address: trusted, but not of the fleet.
    monkeypatch.setattr(certificates, "MEMBER_COMMON_NAME", "127.0.0.1")
    create_certificates(keys, {"public": ["127.0.0.1"]})
    directories = {
        b"desk": keys / "desk",
        b"foreign": keys.parent / "foreign" / "desk",
        b"other host": keys / "elsewhere",
        b"client only": keys / "robot",
        b"public": keys / "public",
    }
    ends, addresses = {}, []
    for name, directory in directories.items():
        addresses.append(find_free_address())
        link = open_link("desk", zenoh_listen=addresses[-1], zenoh_certificates=directory)
        ends[name] = open_channel(link, DESK_CLOUD_CHANNEL)
    link = open_link("robot", zenoh_connect=addresses, zenoh_certificates=keys / "robot")
    robot, robot_received = open_channel(link, ROBOT_CLOUD_CHANNEL)
    wait_until(lambda: robot.count_receivers() and link.count_connections() == 2)
    exchange_datagrams({b"robot": robot} | {name: channel for name, (channel, _) in ends.items()})
    assert set(robot_received) == {b"desk"}
    assert [name for name, (_, received) in ends.items() if received] == [b"desk"]


def test_two_desks_receive_two_robots_through_a_router_without_mixing(keys, open_link):
    address = find_free_address()
    open_link("router", zenoh_listen=address, zenoh_certificates=keys / "desk")
    values = {"zenoh_connect": address, "zenoh_certificates": keys / "robot"}
    desks = [open_link("desk", **values) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        sweeps = {(index, robot_id): [] for index in range(2) for robot_id in "ab"}
        for (index, robot_id), received in sweeps.items():
            receiver = RobotReceiver(desks[index], robot_id, "/points", received.append, print)
            stack.enter_context(receiver)
        points = {"a": create_sweep(seed=1), "b": create_sweep(seed=2)}
        for robot_id in points:
            link = open_link("robot", **values)
            channel = link.open_channel(robot_id, "/points", ROBOT_CLOUD_CHANNEL)
            wait_until(lambda channel=channel: channel.count_receivers() == 2)
            assert channel.count_copies() == 1
            wait_until(lambda name=robot_id: (name, "/points") in desks[0].list_topics())
            with CloudSender(channel, 2e6, fields="x,y,z", keep_order=False) as sender:
                assert sender.send_sweep(points[robot_id], frame_id=robot_id)
        wait_until(lambda: all(sweeps.values()))
    for (_, robot_id), (sweep,) in sweeps.items():
        assert sweep.message_header.frame_id == robot_id
        verify_unordered_reconstruction(points[robot_id], sweep.cloud.points, sweep.error_bound)


def test_sweep_arrives_although_its_link_closes_immediately(open_link, caplog):
    address, sweeps, points = find_free_address(), [], create_sweep()
    desk = open_link("desk", zenoh_listen=address)
    for count in range(1, 7):
        with RobotReceiver(desk, f"rover{count}", "/points", sweeps.append, print):
            with ZenohLink(ZenohSettings(zenoh_connect=address), "robot") as link:
                channel = link.open_channel(f"rover{count}", "/points", ROBOT_CLOUD_CHANNEL)
                wait_until(channel.count_receivers)
                with CloudSender(channel, 1e8, model="realtime") as sender:
                    assert sender.send_sweep(points)
            wait_until(lambda count=count: len(sweeps) == count, 300)
    assert not caplog.records


def test_sender_without_a_receiver_reports_the_skipped_sweep(open_link, caplog):
    link = open_link("robot", zenoh_connect=find_free_address())
    with CloudSender(link.open_channel("rover", "/points", ROBOT_CLOUD_CHANNEL), 1e6) as sender:
        assert not sender.send_sweep(create_sweep())
    assert "no receiver is connected" in caplog.text


@pytest.mark.parametrize("robot_id", ["*", "a/b", "rover-1"])
def test_channel_rejects_an_invalid_robot_id(open_link, robot_id):
    link = open_link("desk", zenoh_listen=find_free_address())
    with pytest.raises(ValueError, match="robot_id must be a letter"):
        link.open_channel(robot_id, "/points", DESK_CLOUD_CHANNEL)


def test_nothing_listens_or_scouts_unless_configured():
    config = create_zenoh_config(ZenohSettings(zenoh_connect="localhost"), "robot")
    assert config["listen"]["endpoints"] == []
    assert not any(options["enabled"] for options in config["scouting"].values())


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"zenoh_listen": "0.0.0.0"}, "requires zenoh_certificates"),
        ({"zenoh_connect": "127.0.0.1,desk.example.org:7447"}, "requires zenoh_certificates"),
        ({"zenoh_connect": "tcp/127.0.0.1:7447"}, "HOST:PORT"),
        ({"zenoh_connect": "127.0.0.1:7447#enable_mtls=false"}, "HOST:PORT"),
        ({"zenoh_connect": "127.0.0.1:70000"}, "HOST:PORT"),
        ({"zenoh_certificates": "keys"}, "requires zenoh_connect"),
        ({"zenoh_certificates": "keys", "zenoh_unencrypted": True}, "must be false"),
        ({"zenoh_certificates": "missing", "zenoh_listen": "[::1]"}, "cannot read"),
    ],
)
def test_unsafe_or_invalid_settings_are_rejected(values, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        create_zenoh_config(ZenohSettings(**values), "robot")


def test_keys_are_private_and_never_overwritten(keys):
    assert {path.stat().st_mode & 0o777 for path in keys.rglob("*key.pem")} == {0o600}
    with pytest.raises(ValueError, match="exists already"):
        create_certificates(keys, {"new": [], "robot": []})
    assert not (keys / "new").exists()
