"""Checkpoints: where they are, what they declare, their containers, and one reader per format."""
