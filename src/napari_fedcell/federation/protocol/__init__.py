"""The data that labs and the server exchange, and its encoding."""
