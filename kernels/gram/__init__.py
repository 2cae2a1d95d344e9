"""The Gram engine, and the losses that run on it."""
