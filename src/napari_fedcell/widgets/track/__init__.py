"""The Track panel."""
