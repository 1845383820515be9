"""The Annotate and train panel."""
