"""The experiment design: each image's condition, replicate and other factors."""
