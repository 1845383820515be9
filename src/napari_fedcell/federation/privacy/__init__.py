"""Records of what labs disclose."""
