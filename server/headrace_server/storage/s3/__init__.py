"""A cache in S3, for machines that share no disk."""
