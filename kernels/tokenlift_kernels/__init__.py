"""One set of ops, and the back ends that run them: `reference` (torch), `cpu` and `cuda`."""
