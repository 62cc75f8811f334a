# One PointCloud2, compressed.

# The header of the original cloud.
std_msgs/Header header

# Chosen at random for each topic when an encoder starts. 0 in a converted bag.
uint32 stream_id

# Counts the frames of a stream, and wraps around. Frames are ordered by this, not by stamp.
uint32 sequence

# Self-describing: an `octattention_ros.codec.Decoder` reads a stream of them without ROS.
uint8[] frame
