"""The server: the gateway, the round loop and their state directory. It never imports torch."""
