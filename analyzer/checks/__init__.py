"""What `golden check`, `gate` and `drill` share: the models to check, a server for them, and reports."""
