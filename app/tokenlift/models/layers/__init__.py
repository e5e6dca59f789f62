"""The blocks of a layer. Each loads what its spec describes, and runs it on the ops."""
