"""Configuration, errors and the records that cross package boundaries. Nothing here imports torch."""
