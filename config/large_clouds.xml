<?xml version="1.0" encoding="UTF-8"?>
<!-- Adds a shared-memory segment that holds several whole clouds to Fast DDS's usual transports.
     With the default of 512 KiB, a large best-effort message overwrites its own start.
     Select this file for the driver and the encoder: with FASTRTPS_DEFAULT_PROFILES_FILE on Humble
     and Jazzy, and FASTDDS_DEFAULT_PROFILES_FILE from Kilted on.
     It declares no UDP transport, which would defeat ROS_LOCALHOST_ONLY. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>50331648</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_clouds" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
