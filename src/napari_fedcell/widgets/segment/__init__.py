"""The Segment panel and its batch section."""
