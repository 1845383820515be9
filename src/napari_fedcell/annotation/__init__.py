"""The annotation project, label edits and the choice of the next image."""
