"""The Gaussian NLL."""
