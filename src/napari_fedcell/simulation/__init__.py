"""Studies of federated training on one computer or a Ray cluster."""
