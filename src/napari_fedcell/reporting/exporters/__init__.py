"""The writers of the formats that `measurement.export` registers."""
