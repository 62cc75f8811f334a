"""Topic selection and per-topic settings of the bag converter."""

from pathlib import Path

import numpy as np
import pytest
from support import create_stationary_sweeps, write_weights_file
from test_bags import (
    CLOUD_TYPE,
    ROS2_TYPESTORE,
    read_keyframe_times,
    run_command,
    serialise_cloud_message,
    write_splits,
)

from octattention_ros import bags
from octattention_ros.bags.bag_reader import BagReader
from octattention_ros.cloud import pack_columns
from octattention_ros.codec.verification import verify_reconstruction

pytestmark = pytest.mark.filterwarnings("ignore:.*metadata.yaml")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_two_sensor_bag(path="in.mcap", names=("/ouster", "/plain"), count=1):
    """Return the sweeps by topic. Only those of /ouster have intensity and ring."""
    plain_sweeps = create_stationary_sweeps(count, 16, 256)
    attributes = {
        "intensity": np.ones(len(plain_sweeps[0]), "f4"),
        "ring": np.ones(len(plain_sweeps[0]), "u2"),
    }
    sweeps = {
        "/ouster": [
            pack_columns({axis: sweep[axis] for axis in "xyz"} | attributes)
            for sweep in plain_sweeps
        ],
        "/plain": plain_sweeps,
    }
    rows = [
        (name, index, bytes(ROS2_TYPESTORE.serialize_cdr(message, CLOUD_TYPE)))
        for index in range(count)
        for name in names
        for message in [serialise_cloud_message(ROS2_TYPESTORE, sweeps[name][index], index)]
    ]
    write_splits("splits", [rows])
    Path("splits/a_0.mcap").rename(path)
    Path("splits").rmdir()
    return sweeps


def list_topics(path):
    return sorted(topic.name for topic in BagReader(Path(path)).read_topics())


def test_topics_converts_those_and_copies_the_rest(capsys):
    sweeps = write_two_sensor_bag()
    assert run_command("bag compress in.mcap part.mcap --topics ouster") == 0
    assert list_topics("part.mcap") == ["/ouster/octattention", "/plain"]
    assert np.array_equal(next(bags.clouds("part.mcap", "/plain")).points[0], sweeps["/plain"][0])
    assert run_command("bag compress part.mcap all.mcap --topics /plain, /ouster") == 0
    assert run_command("bag decompress all.mcap back.mcap --topics /plain/octattention") == 0
    assert list_topics("back.mcap") == ["/ouster/octattention", "/plain"]
    assert run_command("bag compress in.mcap none.mcap --topics /typo") == 1
    assert "['/ouster', '/plain']; got ['/typo']" in capsys.readouterr().err


def test_weights_stay_while_a_topic_stays_compressed(tmp_path):
    model = write_weights_file(tmp_path / "custom", decision_rate=np.array([9], np.int32))
    write_two_sensor_bag()
    bags.compress("in.mcap", "small.mcap", model=model)
    bags.decompress("small.mcap", "back.mcap", topics="/plain")
    assert [sweep.topic for sweep in bags.clouds("back.mcap")] == ["/ouster", "/plain"]


def test_topic_settings_override_the_shared_settings(capsys):
    sweeps = write_two_sensor_bag(count=3)
    options = "--topic-settings plain:max_error=0.2 --topic-settings /ouster:keyframe_interval=2"
    assert run_command(f"bag compress in.mcap small.mcap {options}") == 0
    assert "The error bound of /plain is 0.2 m." in capsys.readouterr().out
    assert [read_keyframe_times("small.mcap", name) for name in sweeps] == [[0, 2], [0, 1, 2]]
    errors = {
        sweep.topic: verify_reconstruction(sweeps[sweep.topic][2], sweep.points[0], 0.2)
        for sweep in bags.SweepSequence("small.mcap")[-2:]
    }
    assert errors["/ouster"] <= 0.02 < errors["/plain"]
    with pytest.raises(ValueError, match=r"topic_settings must be among .* got \['/typo'\]"):
        bags.compress("in.mcap", "none.mcap", topic_settings={"/typo": {"max_error": 0}})


def test_field_that_a_topic_lacks_is_reported_but_a_typo_drops_nothing():
    write_two_sensor_bag()
    report = bags.compress(
        "in.mcap", "a.mcap", fields="x,y,z,intensity", field_tolerance="intensity=1"
    )
    assert report.notes == ["/plain: it has no field intensity"]
    assert [topic.converted for topic in report.topics.values()] == [1, 1]
    names = [sweep.points.dtype.names for sweep in bags.clouds("a.mcap")]
    assert names == [("x", "y", "z", "intensity"), ("x", "y", "z")]
    (cause,) = bags.compress("in.mcap", "b.mcap", fields="x,y,z,intensty").topics["/ouster"].copied
    assert cause.startswith("fields names 'intensty', but the cloud has 'intensity'")


def test_archive_needs_each_topic_in_one_bag_and_records_the_topic_options(capsys):
    Path("fleet").mkdir()
    for name in ("ouster", "plain"):
        write_two_sensor_bag(f"fleet/{name}.mcap", [f"/{name}"])
    command = "bag compress fleet out --topics /ouster --topic-settings /ouster:max_error=0.1"
    assert run_command(command) == run_command(command) == 0
    assert capsys.readouterr().out.count("the output is up to date") == 2
    assert list_topics("out/ouster.mcap") + list_topics("out/plain.mcap") == [
        "/ouster/octattention",
        "/plain",
    ]
    assert run_command(command.replace("0.1", "0.2")) == 1
    assert "converted with other options" in capsys.readouterr().err
    assert run_command("bag compress fleet none --topic-settings /typo:max_error=0") == 1
    assert not Path("none").exists()
