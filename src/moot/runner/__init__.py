"""Loads a model onto a device, and runs the steps that the scheduler plans."""
