"""The wrapper that gives every op its choice of implementation, derivatives, `vmap` and sharding. It knows no op."""
