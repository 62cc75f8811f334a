# The completeness and error bound of a decoded cloud.

# The same as the cloud's.
std_msgs/Header header

# Whether the complete frame arrived, and the fraction of its bytes that did.
bool complete
float32 completeness

# Each point that was sent has a decoded point within this many metres. Infinite if that is unknown.
float64 error

# Beyond this distance the error grows in proportion. 0 if it never does.
float64 sharp_within

# How many points the encoder dropped to meet its size limit: all at distance `reach` or more.
uint32 points_given_up
float64 reach

# No sweep has arrived for `stale_after` seconds. The header is that of the last one.
bool stale
