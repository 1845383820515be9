"""Follow cells through a sequence of masks: `detect_cells`, then `link_cells`, then `render_frame`."""
