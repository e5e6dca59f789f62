"""`tokenlift selftest`. Of other packages, it needs torch, Triton and numpy alone."""
