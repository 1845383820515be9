"""Controls, layer adapters and background jobs that several panels use."""
