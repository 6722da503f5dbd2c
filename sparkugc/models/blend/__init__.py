"""The blend: a pool of items, candidates from several sources, their signals, and the reranker."""
