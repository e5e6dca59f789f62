"""The KV cache's bookkeeping: pages, page tables and cached prefixes. It holds no tensors."""
