"""The losses as modules. `kdkernels` exports them."""
