<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS over a lossy link. A node with `link_domain` or packets copies these settings. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <participant profile_name="link" is_default_profile="true">
    <rtps>
      <!-- The two ends stay matched through an outage, so the stream resumes at once. -->
      <builtin>
        <discovery_config>
          <leaseDuration><sec>120</sec></leaseDuration>
          <leaseAnnouncement><sec>3</sec></leaseAnnouncement>
        </discovery_config>
      </builtin>
    </rtps>
  </participant>
</profiles>
