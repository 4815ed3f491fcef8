"""Training one experiment on several layouts, and finding where they first differ."""
