"""The Federation panel."""
