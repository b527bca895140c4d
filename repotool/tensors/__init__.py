"""Data types, wire forms, and the inputs sent to a model. Imports nothing, so that `validate` starts fast."""
