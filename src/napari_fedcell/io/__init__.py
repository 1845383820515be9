"""Images, masks, annotations and exports on disk."""
