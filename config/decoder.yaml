# The defaults. Pass a changed copy as `decoder_config:=FILE`, or use `ros2 param set`.
# Frames describe themselves, so the encoder's settings are not repeated here.
/**:
  ros__parameters:
    # Each TOPIC/octattention is published as TOPIC/decoded.
    topics: [/points]

    # Needed only for packets encoded with custom weights: the path of the same file.
    model: fast
    # auto, cpu or cuda. Neither this nor `threads` changes the result.
    device: auto
    threads: 2

    # Complete `frames`, or paced `packets` with parity. Both nodes need the same value.
    transport: frames
    # The ROS domain of the link; -1 for the node's own. Both nodes need the same domain.
    link_domain: -1
    # Seconds without a sweep before the output is stale (0 for never), and whether to clear it.
    stale_after: 5.0
    clear_when_stale: false

    # With packets: the robots to receive. Each one's topics are published below /ROBOT_ID.
    robot_id: none
    # The forwarded topics to publish, beside the encoder's diagnostics.
    forward_topics: [/tf, /tf_static]
    # Encoder settings to request, within the robot's remote_limits: max_bitrate=5e5;max_range=30.
    remote_settings: none

    # Zenoh instead of DDS: HOST:PORT to connect to, or ADDRESS:PORT to listen at.
    zenoh_connect: none
    zenoh_listen: none
    # This machine's directory from `octattention certificates`, or else true for no protection.
    zenoh_certificates: none
    zenoh_unencrypted: false

    # When frames arrive faster than they are decoded: `queue` them, or keep only the `newest`.
    when_behind: queue
    # Above this many queued bytes, the oldest frames are skipped.
    queue_bytes: 268435456
    # A frame that has waited this many seconds is skipped, unless it is the newest; 0 for no limit.
    max_queue_age: 5.0

    # `auto` subscribes as the publishers offer; or reliable, best_effort.
    input_reliability: auto
    # reliable or best_effort. RViz receives only from reliable publishers by default.
    output_reliability: reliable
