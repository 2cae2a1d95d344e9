"""The `check` and `demo` commands."""
