# A packet of a frame, or the receiver's report. Each contains a version and checksum.
uint8[] data
