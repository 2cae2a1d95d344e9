"""Finds out at build what each tapped tensor is, and reads it at every call."""
