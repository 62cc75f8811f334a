# The defaults. Pass a changed copy as `encoder_config:=FILE`, or use `ros2 param set`.
/**:
  ros__parameters:
    # Each TOPIC of PointCloud2 is published as TOPIC/octattention.
    topics: [/points]

    # No point moves farther than this, in metres. 0 keeps coordinates exact.
    max_error: 0.02
    # `all`, or the names to keep: x,y,z,intensity.
    fields: all
    # false gives an unordered set of valid points: smaller, but odometry and deskewing need order.
    keep_order: true
    # `none`, or how far each named field may change: intensity=2,time=1e-6.
    field_tolerance: none
    # `auto` takes the smaller; or beam, cartesian.
    lattice: auto
    # The maximum distance between keyframes. Inter frames are smaller, and need the previous frame.
    keyframe_interval: 1
    # Whether to search for the pose with learned registration when ICP fails. It needs torch.
    global_registration: false

    # The size limit of each frame, which is met by increasing the error; 0 for none.
    max_bytes: 0
    # Whether each frame starts with a coarse layer, which has an error bound of its own.
    progressive: false
    # Instead of exceeding this error, rate control drops the farthest points; 0 for no limit.
    error_limit: 0.0
    # Beyond this many metres the error grows in proportion to distance; 0 for never.
    sharp_within: 0.0
    # Crops, in metres. A box is its lowest x, y, z and then its highest.
    min_range: 0.0
    max_range: 0.0
    keep_box: none
    remove_box: none

    # Codec settings of single topics: /livox:max_error=0.05;/livox:fields=x,y,z.
    topic_settings: none

    # Complete `frames`, or paced `packets` with parity. Both nodes need the same value.
    transport: frames
    # The ROS domain of the link; -1 for the node's own. Both nodes need the same domain.
    link_domain: -1
    # Bits per second on the wire, for all topics; 0 for no limit. Congestion control may reduce
    # the rate to `min_bitrate`.
    max_bitrate: 0.0
    min_bitrate: 100000.0
    # The loss rate to assume until reports arrive, and the fine layer's maximum parity fraction.
    assumed_loss: 0.05
    max_parity: 0.4

    # With packets: this robot's name in a fleet.
    robot_id: none
    # Small topics that are sent to the desk, each at most `forward_rate` times per second.
    forward_topics: [/tf, /tf_static]
    forward_rate: 20.0
    # What a desk may change: max_bitrate=2e5..2e6;max_range=10..200.
    remote_limits: none

    # Zenoh instead of DDS: HOST:PORT to connect to, or ADDRESS:PORT to listen at.
    zenoh_connect: none
    zenoh_listen: none
    # This machine's directory from `octattention certificates`, or else true for no protection.
    zenoh_certificates: none
    zenoh_unencrypted: false

    # `auto` uses `fast`, and `realtime` while that is too slow. Any other value is always used:
    # `realtime`, `fast`, `best`, `paper`, or the path of custom weights.
    model: auto
    # For `paper`: the nodes that each window codes. Fewer is slower; 0 for all 1,024.
    window_step: 0
    # auto, cpu or cuda. Neither this nor `threads` changes the bytes.
    device: auto
    threads: 2

    # When clouds arrive faster than they are encoded: `queue` them, or keep only the `newest`.
    when_behind: queue
    # Above this many queued bytes, the oldest clouds are skipped.
    queue_bytes: 268435456
    # A cloud that has waited this many seconds is skipped, unless it is the newest; 0 for no limit.
    max_queue_age: 10.0

    # `auto` subscribes as the publishers offer; or reliable, best_effort.
    input_reliability: auto
    # reliable or best_effort.
    output_reliability: reliable
