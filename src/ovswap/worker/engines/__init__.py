"""What all engines have in common."""
