"""The inference runtimes: OpenVINO and PyTorch."""
