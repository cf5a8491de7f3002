"""Pages in an S3 bucket."""
