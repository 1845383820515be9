"""Segmenting many files into one directory, with provenance and resuming."""
