"""`analyze --variant auto`: other builds of a model, which are made, checked, timed and shortlisted."""
