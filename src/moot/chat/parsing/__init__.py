"""Turns a model's text into events, in linear time and alike however the text is cut into chunks."""
