"""Projects that are written for the stock Lightning Trainer."""
