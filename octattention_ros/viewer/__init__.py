"""Shows files, bags and live streams in Rerun or Foxglove: sources yield events to one output."""
