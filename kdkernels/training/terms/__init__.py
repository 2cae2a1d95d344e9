"""The terms of a `Distiller`'s loss. `kdkernels.terms` exports them."""
