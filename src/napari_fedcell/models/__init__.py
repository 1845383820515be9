"""The networks, the model file and the local model store."""
