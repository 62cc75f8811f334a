"""Soak test of both nodes, with changing sensors and settings, corrupt frames and restarts.

    ./run exec python test/soak.py MINUTES [SECONDS_BETWEEN_CLOUDS]

Frames pass through this process on their way to the decoder. The encoder is restarted in the first
half and the decoder in the second, so the memory of each can be monitored for one half.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from node_harness import NodeHarness, create_cloud_message
from octattention_ros.msg import CompressedCloud
from sensor_msgs.msg import PointCloud2
from soak_streams import STREAM_FACTORIES, create_tiled_map, generate_clouds

from octattention_ros import pointcloud2
from octattention_ros.codec.verification import VerificationError, verify_frame
from octattention_ros.settings import EncoderSettings

PARAMETER_CHOICES = {
    "max_error": [0.0, 0.005, 0.02, 0.02, 0.1],
    "keep_order": [True, True, False],
    "fields": ["all", "all", "x,y,z"],
    "lattice": ["auto", "auto", "auto", "beam", "cartesian"],
    "model": ["fast", "fast", "fast", "realtime", "realtime", "best", "fast_format1"],
    "keyframe_interval": [1, 3, 10],
    "progressive": [False, False, True],
    "threads": [1, 2],
}
TOPICS = {"encoder": "/points", "decoder": "/far"}
PERIOD_SECONDS, RESTART_COUNT, MAX_MEMORY_GROWTH = 0.25, 8, 1.1
ENCODING_TIMEOUT_SECONDS = 300  # for a map with `best`


def corrupt_frame(frame, rng):
    index = rng.randrange(len(frame))
    flipped = frame[:index] + bytes([frame[index] ^ 1 << rng.randrange(8)]) + frame[index + 1 :]
    return rng.choice([flipped, frame[:index], frame + b"\0", rng.randbytes(index)])


def read_resident_megabytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) / 256


class SoakTest:
    def __init__(self, harness):
        self.harness, self.rng, self.counts = harness, random.Random(0), Counter()
        self.settings, self.processes, self.pending = {}, {}, {}
        harness.forks_nodes = False
        self.frames = harness.collect_messages("/points/octattention", CompressedCloud)
        self.decoded = harness.collect_messages("/far/decoded")
        self.sensor = harness.node.create_publisher(PointCloud2, "/points", 50)
        self.link = harness.node.create_publisher(CompressedCloud, "/far/octattention", 50)
        for role in TOPICS:
            self.start_node(role)

    def start_node(self, role):
        if old_process := self.processes.get(role):
            self.rng.choice([old_process.terminate, old_process.kill])()
            old_process.wait()
            self.counts["restarts"] += 1
            assert "Traceback" not in self.harness.read_log(role)
        self.harness.statuses.clear()
        parameters = self.settings if role == "encoder" else {}
        self.processes[role] = self.harness.start_node(role, topics=[TOPICS[role]], **parameters)
        self.harness.wait_until(lambda: self.sensor.get_subscription_count() or role != "encoder")
        self.spin_for(3)  # for discovery

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.harness.wait_until(lambda: time.monotonic() > deadline)

    def change_setting(self, name, value):
        self.settings[name] = value
        assert self.harness.set_parameter("encoder", name, value).successful
        self.counts["parameter changes"] += 1

    def change_random_setting(self):
        name = self.rng.choice(list(PARAMETER_CHOICES))
        self.change_setting(name, self.rng.choice(PARAMETER_CHOICES[name]))

    def warm_up_nodes(self):
        """Cause the growth that happens once: each model's kernels, and the heap of a large map."""
        rng = np.random.default_rng(1)
        for model in ("fast_format1", "best", "fast", "realtime"):
            self.change_setting("model", model)
            for kind, create_stream in list(STREAM_FACTORIES.items())[:-1]:
                self.send_cloud(kind, create_stream(rng)[0])
        for _ in range(2):
            self.send_cloud("map", create_tiled_map(rng))

    def send_cloud(self, kind, points):
        self.sensor.publish(sent := create_cloud_message(points))
        message = self.harness.wait_until(lambda: self.frames, ENCODING_TIMEOUT_SECONDS).pop(0)
        assert message.header == sent.header
        frame, random_value = bytes(message.frame), self.rng.random()
        outcome = "lost" if random_value < 0.01 else "corrupt" if random_value < 0.03 else "intact"
        self.counts[f"frames {outcome}"] += 1
        if outcome == "corrupt":
            message.frame = corrupt_frame(frame, self.rng)
        elif outcome == "intact":
            self.pending[sent.header.stamp.sec] = kind, sent, frame, dict(self.settings)
            self.pending = dict(list(self.pending.items())[-200:])
        if outcome != "lost":
            self.link.publish(message)

    def verify_decoded_clouds(self):
        while self.decoded:
            received = self.decoded.pop(0)
            kind, sent, frame, settings = self.pending.pop(received.header.stamp.sec)
            cloud, decoded = map(pointcloud2.from_message, (sent, received))
            try:
                verify_frame(cloud, frame, decoded.points, EncoderSettings(**settings))
            except VerificationError as error:
                print(f"wrong {kind} cloud with {settings}: {error}", flush=True)
                self.counts["clouds wrong"] += 1
            self.counts.update(["clouds checked", f"{kind} clouds"])
            self.counts["lossless clouds"] += settings.get("max_error") == 0


def run_soak_test(harness, seconds, period=PERIOD_SECONDS):
    """Return the event counts, and each node's megabytes during its half without restarts."""
    test, start_time, memory = SoakTest(harness), time.monotonic(), {role: [] for role in TOPICS}
    for kind, points in generate_clouds(np.random.default_rng(0)):
        if (progress := (time.monotonic() - start_time) / seconds) >= 1:
            break
        restarted_role, monitored_role = list(TOPICS)[:: 1 if progress < 0.5 else -1]
        if not memory[monitored_role]:
            test.warm_up_nodes()
        if test.counts["restarts"] < int(progress * RESTART_COUNT + 0.5):
            test.start_node(restarted_role)
        if test.rng.random() < 0.04:
            test.change_random_setting()
        test.send_cloud(kind, points)
        test.spin_for(period)
        test.verify_decoded_clouds()
        assert all(process.poll() is None for process in test.processes.values())
        memory[monitored_role].append(read_resident_megabytes(test.processes[monitored_role]))
    return test.counts, memory


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, NodeHarness(Path(directory)) as harness:
        counts, memory = run_soak_test(harness, 60 * float(sys.argv[1]), *map(float, sys.argv[2:]))
    print(dict(counts))
    growths = []
    for role, sizes in memory.items():
        size = len(sizes) // 4
        quarters = [statistics.median(sizes[index * size :][:size]) for index in range(4)]
        print(f"{role}: {', '.join(f'{median:.0f}' for median in quarters)} MB in each quarter")
        growths.append(quarters[3] / quarters[1])
    assert not counts["clouds wrong"]
    assert counts["clouds checked"] > 0.8 * counts["frames intact"]
    assert max(growths) < MAX_MEMORY_GROWTH, f"a node's memory grows: factors {growths}"
