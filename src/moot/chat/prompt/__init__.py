"""Turns a conversation into a prompt's tokens, losing nothing on the way."""
