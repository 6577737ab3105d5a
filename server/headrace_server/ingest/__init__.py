"""From files to blocks, and from blocks to the index that the planner reads."""
