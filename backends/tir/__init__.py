"""Building TVM's low-level IR, for any target. Importing TVM takes a second."""
