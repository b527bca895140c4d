"""A rehearsal of rollouts, faults and a restart, under load. See docs/drill.md."""
