"""Exit status 0 means that the input can be deleted, and only a bag is ever replaced."""

import dataclasses
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mcap.writer
import numpy as np
import pytest
from support import write_weights_file
from test_bags import (
    STRING_TYPE,
    create_bag,
    list_directory,
    read_bag_contents,
    run_command,
    snapshot_directory,
    write_bare_mcap,
)

from octattention_ros import bags
from octattention_ros.bags import zstd_file
from octattention_ros.bags.bag_writer import BagWriter
from octattention_ros.settings import EncoderSettings, define_setting


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_clouds(path):
    return len(list(bags.clouds(path)))


def record_drive(cloud_count, **options):
    shutil.rmtree("fleet/drive", ignore_errors=True)
    Path("fleet").mkdir(exist_ok=True)
    create_bag("fleet/drive", count=cloud_count, **options)


@pytest.mark.parametrize("has_metadata", [False, True])
@pytest.mark.parametrize("name", ["thesis.tex", ".hidden", "maps/a.pgm", "other_1.mcap"])
def test_force_deletes_no_unrelated_file(name, has_metadata):
    create_bag("in", count=1)
    if has_metadata:
        create_bag("out", count=1)
    for path in map(Path, ["out/test_0.mcap"] * (not has_metadata) + [f"out/{name}"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("data")
    expected = snapshot_directory()
    assert (
        run_command("bag compress in out --force")
        == run_command(f"bag compress in out/{name}/.. --force")
        == 1
    )
    assert snapshot_directory() == expected


def test_force_replaces_earlier_output_unless_its_extra_files_were_edited():
    create_bag("in", count=1)
    Path("in/notes.txt").write_text("rain")
    assert run_command("bag compress in out") == run_command("bag compress in out --force") == 0
    Path("out/notes.txt").write_text("snow")
    assert (
        run_command("bag compress in out --force")
        == run_command("bag compress in out/notes.txt --force")
        == 1
    )
    assert Path("out/notes.txt").read_text() == "snow"


def test_force_keeps_the_target_of_a_symbolic_link_in_the_input():
    create_bag("out", count=1)
    Path("in").mkdir()
    for path in Path("out").iterdir():
        Path("in", path.name).symlink_to(path.absolute())
    expected = snapshot_directory()
    assert run_command("bag compress in out --force") == 1
    assert snapshot_directory() == expected


def test_archive_converts_a_grown_input_and_an_empty_output_directory(capsys):
    record_drive(1)
    Path("out/drive").mkdir(parents=True)
    assert (run_command("bag compress fleet out"), count_clouds("out/drive")) == (0, 1)
    record_drive(3)
    assert (run_command("bag compress fleet out"), count_clouds("out/drive")) == (0, 3)
    assert "skipped" not in capsys.readouterr().out
    Path("out").rename("moved")
    assert run_command("bag compress fleet moved") == 0
    assert "skipped" in capsys.readouterr().out
    assert (run_command("bag decompress moved back"), list_directory("back")[1:]) == (0, ["drive"])


@pytest.mark.parametrize("change", ["input", "output", "options", "receipt", "extra_file"])
def test_archive_keeps_an_output_that_does_not_match_its_input(change, capsys):
    record_drive(2)
    Path("fleet/log.txt").write_text("one")
    assert run_command("bag compress fleet out") == 0
    if change == "input":
        record_drive(1)
    elif change == "output":
        os.truncate("out/drive/drive.mcap", 1000)
    elif change == "receipt":
        shutil.rmtree("out/.octattention-receipts")
    elif change == "extra_file":
        Path("fleet/log.txt").write_text("two")
    expected = snapshot_directory("out")
    command = "bag compress fleet out" + " --max-error 0.01" * (change == "options")
    assert run_command(command) == 1
    assert "--force" in capsys.readouterr().err
    assert snapshot_directory("out") == expected
    assert run_command(f"{command} --force") == run_command(command) == 0


def test_archive_converts_each_bag_once_despite_symbolic_link_cycles():
    record_drive(1)
    Path("fleet/robot").mkdir()
    Path("fleet/self").symlink_to(".")
    Path("fleet/robot/parent").symlink_to("..")
    assert run_command("bag compress fleet out") == 0
    assert list(Path("out").rglob("*.mcap")) == [Path("out/drive/drive.mcap")]


def test_archive_mirrors_empty_directories():
    record_drive(1)
    Path("fleet/robot/logs").mkdir(parents=True)
    assert run_command("bag compress fleet out") == run_command("bag compress fleet out") == 0
    assert run_command("bag decompress out back") == 0
    assert list_directory("out/robot/logs") == list_directory("back/robot/logs") == []


def test_archive_receipt_remains_valid_after_a_setting_is_added(monkeypatch, capsys):
    @dataclasses.dataclass(frozen=True)
    class ExtendedSettings(EncoderSettings):
        added_setting: int = define_setting(7, "a setting of a later release")

    record_drive(1)
    assert run_command("bag compress fleet out --max-error 0.05") == 0
    monkeypatch.setattr("octattention_ros.cli.bag.EncoderSettings", ExtendedSettings)
    assert run_command("bag compress fleet out --max-error 0.05 --min-range 0") == 0
    assert "the output is up to date" in capsys.readouterr().out
    for options in ("", "--max-error 0.05 --added-setting 8"):
        assert run_command(f"bag compress fleet out {options}") == 1
        assert "converted with other options" in capsys.readouterr().err


def test_archive_repeats_the_exit_status_of_a_corrupt_input():
    Path("fleet").mkdir()
    os.truncate(path := write_bare_mcap("fleet/a.mcap"), path.stat().st_size - 50)
    assert run_command("bag compress fleet out") == run_command("bag compress fleet out") == 3


def test_archive_applies_a_write_ahead_log_and_does_not_copy_it():
    create_bag("live", "sqlite3", 1)
    Path("fleet").mkdir()
    with closing(sqlite3.connect("live/live.db3")) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL;"
            " INSERT INTO messages SELECT id + 10, topic_id, timestamp, data FROM messages"
        )
        for path in Path("live").glob("live.db3*"):
            shutil.copy(path, "fleet")
    assert run_command("bag compress fleet out") == 0
    assert (list_directory("out")[1:], count_clouds("out/live.db3")) == (["live.db3"], 2)
    assert run_command("bag decompress out/live.db3 fleet/live.db3 --force") == 0
    assert (list_directory("fleet"), count_clouds("fleet/live.db3")) == (["live.db3"], 2)


def test_archive_output_names_match_their_containers():
    Path("fleet").mkdir()
    create_bag("fleet/ros2.bag", count=1)
    create_bag("fleet/ros1.bag", "ros1", 1)
    assert (
        run_command("bag compress fleet same")
        == run_command("bag compress fleet out --container mcap")
        == 0
    )
    assert Path("same/ros2.bag/metadata.yaml").is_file()
    assert list_directory("out")[1:] == ["ros1.mcap", "ros2.bag.mcap"]


def test_input_that_grows_during_conversion_is_reported(monkeypatch):
    create_bag("in", count=1)
    finish = BagWriter.finish

    def add_split_and_finish(self):
        Path("in/in.mcap").touch()
        finish(self)

    monkeypatch.setattr(BagWriter, "finish", add_split_and_finish)
    assert run_command("bag compress in out") == 3


@pytest.mark.parametrize(
    ("encoding", "options", "expected_loss"),
    [
        ("cdr", {}, None),
        ("cdr", {"publish_time": 0, "metadata": {"mount": ""}}, None),
        ("cdr", {"publish_time": 9}, "publish_time of 1 message(s) on /b"),
        ("cdr", {"sequence": 4}, "sequence of 1 message(s) on /b"),
        ("cdr", {"metadata": {"mount": "roof"}}, "metadata ['mount'] of /b"),
        ("cdr", {"definition": b"string text"}, f"second definition of {STRING_TYPE}"),
        ("ros1", {"metadata": {"mount": "roof"}, "definition": b"string text"}, None),
        ("ros1", {"publish_time": 9}, "publish_time of 1 message(s) on /b"),
    ],
)
def test_exit_status_is_3_only_if_the_container_drops_values(
    encoding, options, expected_loss, capsys
):
    defaults = {"publish_time": 10, "sequence": 0, "metadata": {}, "definition": b"string data"}
    with Path("in.mcap").open("wb") as file:
        writer = mcap.writer.Writer(file)
        writer.start()
        for name, values in (("/a", defaults), ("/b", defaults | options)):
            schema = writer.register_schema(STRING_TYPE, "ros2msg", values["definition"])
            channel = writer.register_channel(name, encoding, schema, values["metadata"])
            writer.add_message(channel, 10, bytes(8), values["publish_time"], values["sequence"])
        writer.finish()
    target = "out.db3" if encoding == "cdr" else "out.bag"
    assert run_command(f"bag compress in.mcap {target}") == (3 if expected_loss else 0)
    assert (expected_loss or "") in capsys.readouterr().err
    assert Path(target).is_file()
    assert run_command("bag compress in.mcap out.mcap") == 0


def test_verification_rejects_an_unreadable_output(monkeypatch):
    monkeypatch.setattr(zstd_file, "compress_file", shutil.copyfile)
    create_bag("in", count=1)
    assert (run_command("bag compress in out.mcap.zstd"), list_directory()) == (1, ["in"])


@pytest.mark.parametrize("target", ["one.pcd", "one.LAZ", "one.zip", "a.bag --container mcap"])
def test_output_name_of_another_format_is_rejected(target):
    create_bag("in", count=1)
    assert (run_command(f"bag decompress in {target}"), list_directory()) == (1, ["in"])


def test_weights_in_the_first_split_decode_later_splits(tmp_path):
    model = write_weights_file(tmp_path / "custom", decision_rate=np.array([9], np.int32))
    Path("in").mkdir()
    for index in range(2):
        (create_bag(f"part{index}", "sqlite3", 1) / f"part{index}.db3").rename(f"in/in_{index}.db3")
    bags.compress("in", "small", model=model)
    model.unlink()
    with closing(sqlite3.connect("small/in_1.db3")) as database, database:
        database.execute(
            "DELETE FROM messages WHERE topic_id IN"
            " (SELECT id FROM topics WHERE name LIKE '%/weights')"
        )
    assert bags.decompress("small", "back").topics["/points/octattention"].converted == 2
    # Converted alone, the first split must keep the only copy of the weights.
    assert run_command("bag decompress small/in_0.db3 first.db3") == 0
    assert len(read_bag_contents("first.db3")[0]["/points/octattention/weights"]) == 1
