"""Data types, wire forms and comparison. Imports nothing, so that `validate` starts fast."""
