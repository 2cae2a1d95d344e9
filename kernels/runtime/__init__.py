"""What every loss's kernels share: planning, launching, addressing and elementary functions."""
