"""The paged KV cache: its pages, each sequence's share of them, and prefix caching. Back ends supply the storage."""
