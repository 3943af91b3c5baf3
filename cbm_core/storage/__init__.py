"""Files in folders and in buckets (S3, Google Cloud Storage), locks, tensor files, and the store of stages."""
