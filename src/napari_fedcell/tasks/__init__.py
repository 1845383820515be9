"""The learning problems. Each `Task` gives its data, network, loss, scores and prediction."""
