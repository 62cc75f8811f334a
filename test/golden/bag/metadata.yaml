rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 200000000
  files:
  - duration:
      nanoseconds: 200000000
    message_count: 3
    path: raw.mcap
    starting_time:
      nanoseconds_since_epoch: 5
  message_count: 3
  relative_file_paths:
  - raw.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 5
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 3
    topic_metadata:
      name: /points/octattention
      offered_qos_profiles: []
      serialization_format: cdr
      type: octattention_ros/msg/CompressedCloud
      type_description_hash: ''
  version: 9
