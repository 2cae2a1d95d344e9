"""What all losses share: their record, checks, dispatch, and the bridge to autograd."""
