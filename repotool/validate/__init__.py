"""The rules that a repository is checked against, their diagnostics, and the reports made of them."""
