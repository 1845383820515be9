"""Figures, overlays, the HTML report and the writers of export formats."""
