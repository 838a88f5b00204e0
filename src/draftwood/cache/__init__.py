"""The paged KV cache and the recurrent states. This package allocates them, and back ends supply the storage."""
