"""The device's side of an engine: it loads the model, and runs the batches that it is given."""
