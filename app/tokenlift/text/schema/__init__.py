"""From a JSON schema to a grammar of the values that follow it."""
