"""Logit distillation."""
