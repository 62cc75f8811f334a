# Minimum latency, at the quality that the link allows. `teleop:=true` loads this in both nodes.
/**:
  ros__parameters:
    transport: packets
    when_behind: newest
    # The robot and the operator have different values of ROS_DOMAIN_ID, and share only this domain.
    # With zenoh_connect or zenoh_listen, it is not used.
    link_domain: 42

    # Encoder parameters.
    max_bitrate: 2000000.0
    max_error: 0.02
    error_limit: 0.5
    fields: x,y,z
    keep_order: false
    # Each frame starts with a coarse layer, which keeps an error bound when packets are lost.
    progressive: true

    # Decoder parameters.
    stale_after: 0.7
    clear_when_stale: true
