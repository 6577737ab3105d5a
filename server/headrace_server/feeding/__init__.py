"""From blocks and a plan to frames."""
