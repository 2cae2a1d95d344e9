"""Distillation of logits at a temperature (Hinton et al., 2015)."""
