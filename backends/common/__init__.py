"""What the cpu and GPU backends share: tile-and-fuse, arenas and iteration spaces."""
