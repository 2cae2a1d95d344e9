"""A small distillation on Fashion-MNIST, which needs no download."""
