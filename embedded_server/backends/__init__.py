"""What runs one batch on one instance."""
