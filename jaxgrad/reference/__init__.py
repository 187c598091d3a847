"""Every op in plain JAX, as its definition. Arguments have been checked and broadcast by `jaxgrad.ops`."""
