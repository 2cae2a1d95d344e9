"""A file for each loss: its inputs, checks, formula, portable form, function and module."""
