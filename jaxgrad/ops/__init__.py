"""The public ops: their argument checks and documentation."""
