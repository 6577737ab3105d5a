"""Which trainers have which run open."""
