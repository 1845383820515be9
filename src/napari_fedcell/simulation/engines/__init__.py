"""Where simulated labs run: in this process or on Ray."""
