"""The Predict panel, for lesions and grading."""
