"""The portable path: each reference in float32, except where algebra saves work."""
