"""Storage, child processes, logging and progress reporting, which every other package may use."""
