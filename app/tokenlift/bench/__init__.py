"""`tokenlift bench`: puts a load on any OpenAI-compatible server, and records what it does."""
