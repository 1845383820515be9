"""Federated learning: the round protocol, strategies, the server and the labs' client."""
