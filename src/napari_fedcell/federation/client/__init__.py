"""A lab's side of a federation: it holds the images and makes only outbound connections."""
