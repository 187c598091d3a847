"""From the step of a `lax.scan` to a binary. `docs/architecture.md` follows the passes in order."""
