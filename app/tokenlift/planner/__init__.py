"""`tokenlift plan`: estimates that need no server and no weights."""
