"""Measures an engine in this process, or any OpenAI-compatible server, in the same way."""
