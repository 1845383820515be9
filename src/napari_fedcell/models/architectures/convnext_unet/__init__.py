"""The generalist's network: a ConvNeXt encoder with a light decoder."""
