"""The bridge to the compiled kernels, and the rules that make every op compose with JAX."""
