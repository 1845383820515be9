"""Images, label arrays, outlines and overlaps: data types with no I/O."""
