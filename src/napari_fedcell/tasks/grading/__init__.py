"""Grades of H&E tissue, with encoders that see each tile at several sizes."""
