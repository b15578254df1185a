"""The embedding and reranking APIs."""
