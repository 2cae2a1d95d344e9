"""Attention transfer."""
